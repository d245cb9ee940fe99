"""Which feed serves an objective."""

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.objectives.feed import Feed
from jaxrl.objectives.grpo.feed import RolloutFeed
from jaxrl.objectives.on_policy import OnPolicy
from jaxrl.objectives.seq2seq.feed import PredictionFeed
from jaxrl.objectives.seq2seq.objective import Seq2Seq
from jaxrl.training.job import Job
from jaxrl.training.step import Programs


def make_feed(job: Job, programs: Programs, grid: MicrobatchShape, *datasets: Dataset) -> Feed:
    """With no datasets, as in planning, it is sized by the config's limits."""
    if isinstance(job.objective, Seq2Seq):
        return PredictionFeed(job, grid, programs)
    if not isinstance(job.objective, OnPolicy):
        return Feed(job, grid)
    if not datasets:
        # The stop ids are constants of the program, and their values change no size.
        longest = job.objective.data.max_prompt_length or 1
        return RolloutFeed(job, grid, programs, longest, job.objective.tiles_per_row(None, longest), stop_ids=(0,))
    longest = max(int(dataset.prompt_lengths.max()) for dataset in datasets)
    tiles = max(int(dataset.tiles.max()) for dataset in datasets)
    return RolloutFeed(job, grid, programs, longest, tiles, job.pretrained.stop_ids)
