"""BLEU and ROUGE, from 0 to 100, as transformers' translation and summarisation examples compute them."""

import statistics
from collections.abc import Sequence

_ROUGES = ("rouge1", "rouge2", "rougeL")
TEXT_SCORES = ("bleu", *_ROUGES)


def text_scores(predictions: Sequence[str], references: Sequence[str], language: str | None) -> dict[str, float]:
    """sacreBLEU over the whole corpus, and the mean of each text's ROUGE F-measures, with stemming."""
    # These take a second to load, which a run that never generates need not pay.
    from rouge_score import rouge_scorer, tokenizers
    from sacrebleu import BLEU

    # Without spaces between its words, a sentence would count as one word.
    splitting = {"zh": "zh", "ja": "char"}.get((language or "")[:2], "13a")
    bleu = BLEU(tokenize=splitting, force=True).corpus_score(predictions, [references]).score
    scorer = rouge_scorer.RougeScorer(_ROUGES, tokenizer=tokenizers.DefaultTokenizer(use_stemmer=True))
    rouges = [scorer.score(reference, text) for text, reference in zip(predictions, references, strict=True)]
    return {"bleu": bleu} | {name: 100 * statistics.fmean(x[name].fmeasure for x in rouges) for name in _ROUGES}
