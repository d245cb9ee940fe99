"""Opening the teacher, and refusing one that cannot read the student's rows."""

import os

from jaxrl.errors import UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.folder import is_tokenizer_file
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.processor import load_image_processor
from jaxrl.inference.loading import frozen_decoder
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.distill.config import DistillConfig
from jaxrl.objectives.setup import Setup
from jaxrl.storage import is_remote

KEY = "objective.teacher"
_IMAGE_LAYOUT = ("image_token", "tile_size", "tokens_per_tile")


def open_teacher(config: DistillConfig, setup: Setup[LanguageModel]) -> tuple[Pretrained, LanguageModel]:
    """The teacher's files and its model, which computes as the student does. No weights are read."""
    student = setup.pretrained
    if config.teacher_model_revision and (is_remote(config.teacher) or os.path.isdir(config.teacher)):
        raise UserError(f"{KEY}_model_revision applies to the hub, but {config.teacher} is a folder. Leave it out.")
    named = ModelConfig(name=config.teacher, revision=config.teacher_model_revision)
    teacher = Pretrained(named, student.processor_changes, key=KEY, tower=student.has_vision)
    # A plan may have no more of a model than its `config.json`. Nothing else gets far without a tokenizer.
    is_described = any(map(is_tokenizer_file, student.files.names)) or student.adapter is not None
    problem = _other_architecture(teacher, student) or (_other_inputs(teacher, student) if is_described else None)
    if problem:
        raise UserError(f"{KEY}: {config.teacher} {problem}")
    if (positions := teacher.spec.max_positions) < min(student.spec.max_positions, setup.max_length):
        remedy = "Lower data.max_length" + (" or objective.max_completion_length" if config.on_policy else "")
        raise UserError(f"{KEY}: {config.teacher} has only {positions} positions, for {setup.max_length}. {remedy}.")
    return teacher, frozen_decoder(teacher, setup.model, setup.data.max_length)


def _other_architecture(teacher: Pretrained, student: Pretrained) -> str | None:
    """What the two `config.json` files rule out, with its remedy."""
    if not issubclass(teacher.model_class, LanguageModel):
        return f"is a {teacher.settings['model_type']} model. Name a decoder."
    if _is_the_same_model(teacher, student):
        return "is the student itself, so there is nothing to learn. Name another model."
    if not student.has_vision:
        return None
    if not teacher.has_vision:
        return f"takes no images, but {student.name} does. Name a teacher of the same vision-language family."
    theirs, ours = teacher.vision_spec, student.vision_spec
    if type(theirs) is not type(ours) or any(getattr(theirs, key) != getattr(ours, key) for key in _IMAGE_LAYOUT):
        return f"makes other tokens of an image than {student.name}. Name a teacher of the same vision-language family."
    return None


def _is_the_same_model(teacher: Pretrained, student: Pretrained) -> bool:
    if student.config.from_scratch or student.config.adapter:
        return False
    names = {(os.path.normpath(each.given_address), each.config.revision) for each in (teacher, student)}
    return len(names) == 1


def _other_inputs(teacher: Pretrained, student: Pretrained) -> str | None:
    """What the tokenizers and the image processors rule out, with its remedy."""
    theirs, ours = teacher.tokenizer.get_vocab(), student.tokenizer.get_vocab()
    if theirs != ours:
        token = min((ours.items() ^ theirs.items()), key=lambda item: (item[1], item[0] not in ours))[0]
        there, here = (f"token {each[token]}" if token in each else "no token" for each in (theirs, ours))
        return (
            f"has another vocabulary than {student.name}: {token!r} is {there} for the teacher, and {here} for the "
            "student. Name a teacher with the same tokenizer, or let it write answers and train on those with sft."
        )
    # Rows beyond the tokenizer's are padding, and may differ.
    if teacher.spec.vocabulary < (needed := min(student.spec.vocabulary, max(ours.values()) + 1)):
        return (
            f"has rows for {teacher.spec.vocabulary} tokens, fewer than the {needed} that {student.name} uses. "
            "Name a teacher that knows them all."
        )
    if student.has_vision:
        there, here = (load_image_processor(x.files, x.processor_changes).to_dict() for x in (teacher, student))
        if key := next((key for key in sorted(there.keys() | here.keys()) if there.get(key) != here.get(key)), None):
            return (
                f"prepares images otherwise than {student.name}: its {key} is {there.get(key)}, and the student's "
                f"{here.get(key)}. Both get the same pixels, so name another teacher, or set data.processor_kwargs."
                f"{key}, which applies to both."
            )
    return None
