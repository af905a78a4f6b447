"""ascend-sfa's `Layer` on its CPU backend, whose work torch cannot see, made open to graph capture."""

from . import graphs, journal

# Each stage, and the argument that gives it the place of its result.
STAGES = {"reserve": None, "send_queries": None, "send_history": None, "select": "topk", "attention": "out"}


class RecordedLayer:
    def __init__(self, layer):
        self._layer = layer

    def __getattr__(self, name):
        value = getattr(self._layer, name)
        if name not in STAGES:
            return value

        def stage(*args, **kwargs):
            journal.note("stage", name)
            result = value(*args, **kwargs)
            journal.note("end", name)
            return result

        return graphs.launch(stage, STAGES[name])
