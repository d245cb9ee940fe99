import shutil

import pytest

from tests.tpu.cloud import Cloud

TOOLS = (
    "awk bash cat chmod cksum cp date dirname env find flock grep gzip install mkdir mktemp mv perl readlink rm sed "
    "setsid sort tail tar touch true wc"
)


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    """The rest of the PATH: only these programs, so that a real gcloud or installer is out of reach."""
    folder = tmp_path_factory.mktemp("tools")
    for tool in TOOLS.split():
        (folder / tool).symlink_to(shutil.which(tool))
    return folder


@pytest.fixture
def cloud(tmp_path, tools):
    cloud = Cloud(tmp_path, tools)
    yield cloud
    cloud.write("finish")


@pytest.fixture(scope="session")
def prepared_state(tmp_path_factory, tools):
    cloud = Cloud(tmp_path_factory.mktemp("prepared"), tools)
    cloud.run("create", "v5e-16")
    cloud.run("setup")
    cloud.write("calls")
    return cloud.state


@pytest.fixture
def pod(cloud, prepared_state):
    """A cloud whose TPU is created and set up."""
    shutil.copytree(prepared_state, cloud.state, dirs_exist_ok=True)
    return cloud
