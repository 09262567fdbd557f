"""`load_to_ssd`: loading a model that doesn't fit in memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from offload.engine.counters import Counters
from offload.engine.engine import Engine, shared_engine
from offload.errors import PendingWarnings
from offload.options import Config, Size, Switch, explains_unknown_keywords, given_options
from offload.paths import Directories
from offload.weights.loading import loading_to


@explains_unknown_keywords
def load_to_ssd(
    path: Directories = None,
    *,
    disk: Size = None,
    min_bytes: Size = None,
    backend: str | None = None,
    checksum: Switch = None,
    max_write_rate: Size = None,
    enabled: Switch = None,
) -> contextlib.AbstractContextManager[None]:
    """Sends the layers' weights to the drives while transformers or diffusers loads them in a `with` block.

        with offload.load_to_ssd("/mnt/nvme"):
            model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda")
        model = get_peft_model(model, lora)
        offload.attach(model, "/mnt/nvme", recompute="all")

    Each weight is written once, after it has been converted and quantized. The model looks as if it were on
    its device, and reads a weight whenever that is used. A later `attach` reads them ahead. It writes nothing
    again if it has the same `path`, `backend` and `checksum`.

    Args:
        path: A directory, or a sequence with one per drive, as for `attach`.
        disk, min_bytes, backend, checksum, max_write_rate, enabled: As for `attach`.

    Returns:
        The context manager.

    Raises:
        ConfigError: An option is wrong, or a directory can't be used.
        OffloadError: `from_pretrained` raises it if the drives can't take the weights.
    """
    config = Config.parse(path, given_options(locals()))
    return _loading_a_model(config) if config.enabled else contextlib.nullcontext()


def engine_for_loading(config: Config) -> Engine:
    """The options for activations mean nothing yet, and `host` would pin its RAM a second time."""
    return shared_engine(replace(config, keep=0, host=0, memory=None, trace=None))


@contextlib.contextmanager
def _loading_a_model(config: Config) -> Iterator[None]:
    engine, counters, warnings = engine_for_loading(config), Counters(), PendingWarnings()
    with loading_to(lambda: engine, counters):
        yield
    warnings.take_over(engine.warnings)
    if not counters.weight_bytes_written:
        warnings.add(
            "nothing loaded",
            "load_to_ssd wrote no weights. It needs from_pretrained of transformers or diffusers inside its "
            "block, and a model with repeated layers whose weights are as large as min_bytes.",
        )
    warnings.emit()
