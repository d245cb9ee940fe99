"""The tags with which some families set reasoning and calls apart from an answer, in place of `<think>`."""

from typing import NamedTuple


class ChannelTags(NamedTuple):
    """How a turn's reasoning and calls are written."""

    open: str
    close: str
    call: str
    """What opens a call."""
    label: str = ""
    """The plain text that follows `open`."""
    padding: str = ""
    """What ends reasoning that is not empty."""

    def around(self, reasoning: str) -> str:
        """The reasoning as the model writes it."""
        padded = reasoning + self.padding if reasoning else ""
        return self.open + self.label + padded + self.close


GEMMA_4 = ChannelTags("<|channel>", "<channel|>", "<|tool_call>", label="thought\n", padding="\n")
MINISTRAL_3 = ChannelTags("[THINK]", "[/THINK]", "[TOOL_CALLS]")


def channel_tags(template: str) -> ChannelTags | None:
    """The tags that a chat template's source spells out."""
    if GEMMA_4.open in template and GEMMA_4.close in template:
        return GEMMA_4
    # Mistral's earlier, text-only models have `[THINK]` too, and programs rely on their turns being plain text.
    if MINISTRAL_3.close in template and "[IMG]" in template:
        return MINISTRAL_3
    return None
