"""Says what each of PEFT's tasks means: the classes that do it, and the heads that are saved."""

from typing import NamedTuple

from ckptscope.architectures.configs import Config

_GENERATING = ("CausalLM", "Seq2SeqLM", "ImageTextToText", "SpeechSeq2Seq", "MultimodalLM")
_CLASSIFYING = ("SequenceClassification", "ImageClassification", "AudioClassification")
_CLASSIFIERS = ("classifier", "score", "pre_classifier")


class Task(NamedTuple):
    """What a `task_type` means.

    Attributes:
        auto_classes: The ends of the names of the Auto classes that its models are loaded with.
        heads: The modules that peft saves whole, whether or not the config lists them.
    """

    auto_classes: tuple[str, ...]
    heads: tuple[str, ...] = ()

    def classes(self, config: Config) -> list[str]:
        """Return a model type's classes for this task."""
        names = (config.auto_class(f"AutoModelFor{task}") for task in self.auto_classes)
        return list(dict.fromkeys(filter(None, names)))


TASKS = {
    "CAUSAL_LM": Task(_GENERATING),
    "SEQ_2_SEQ_LM": Task(("Seq2SeqLM", *_GENERATING)),
    "SEQ_CLS": Task(_CLASSIFYING, _CLASSIFIERS),
    "TOKEN_CLS": Task(("TokenClassification",), _CLASSIFIERS),
    "QUESTION_ANS": Task(("QuestionAnswering",), ("qa_outputs",)),
    "FEATURE_EXTRACTION": Task(()),
}
