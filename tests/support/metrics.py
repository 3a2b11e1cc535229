"""Local `evaluate` modules that take what the Hub's accuracy, F1, seqeval and sacreBLEU take."""

import datasets
import evaluate


class Recording(evaluate.Metric):
    """Scores exact agreement, and keeps what it was given."""

    predictions = references = datasets.Value("int32")

    def _info(self):
        features = datasets.Features({"predictions": self.predictions, "references": self.references})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        self.given = (list(predictions), list(references))
        return {"accuracy": sum(a == b for a, b in zip(*self.given, strict=True)) / len(self.given[0])}


class Averaged(Recording):
    def _compute(self, predictions, references, average="binary"):
        return {"average": average}


class Errors(Recording):
    predictions = references = datasets.Value("float32")


class Tags(Recording):
    predictions = references = datasets.Sequence(datasets.Value("string"))

    def _compute(self, predictions, references):
        return {"overall": super()._compute(predictions, references)}


class Texts(Recording):
    predictions, references = datasets.Value("string"), datasets.Sequence(datasets.Value("string"))
