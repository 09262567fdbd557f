"""Traces of models without weights: shortcuts against the long way, and figures against measured ones."""

from dataclasses import replace

import pytest

from offload.options import Level
from offload.planning import meta_tracer, sampled_layers, skipping
from offload.planning.advice import describe_thread
from offload.planning.largest import largest_size
from offload.planning.models import load_config
from offload.planning.replay import replay_plain
from offload.planning.savings import candidates, parse_for_plan
from tests.harness.planning import config_of, projection_of

from benchmarks import published_runs  # isort: skip

TILES = [(False, False), ("head", False), (True, False), (True, True)]


@pytest.mark.parametrize(
    ("kind", "layers", "mode", "options", "running"),
    [
        ("llama", 7, Level.ALL_BUT_ATTENTION, {}, 5),
        ("llama", 7, "checkpoint", {"lora_rank": 4}, 5),
        ("llama", 13, (Level.ALL,) * 7 + (Level.NONE,) * 6, {"lora_rank": 4, "tile": 1024}, 10),
        pytest.param(
            "llama",
            7,
            Level.ALL,
            {"lora_rank": 4, "tile": 512, "tile_layers": True},
            5,
            marks=pytest.mark.slow,
        ),
        ("gpt_oss", 10, "plain", {}, 6),
        # Each layer's input is held until the graph is dropped, which a copy of its events wouldn't show.
        ("llama", 7, "plain", {"lora_rank": 4, "quantize": "int8"}, 7),
    ],
)
def test_skipping_layers_changes_nothing(monkeypatch, kind, layers, mode, options, running):
    def trace():
        tracer = projection_of(config_of(kind, num_hidden_layers=layers), **options).tracer
        tracer.trace("plain", 1, 256)
        return tracer.trace(mode, 1, 4096)

    recorded, record = [], meta_tracer.record
    monkeypatch.setattr(meta_tracer, "record", lambda *given: recorded.append(record(*given)) or recorded[-1])
    short = trace()
    assert len(recorded[-1].called_layers) == running
    monkeypatch.setattr(skipping, "_LONGEST_PERIOD", 0)
    whole = trace()
    assert short.sizes == whole.sizes
    assert sum(short.by_layer(), ()) == pytest.approx(sum(whole.by_layer(), ()))
    assert short.seconds == pytest.approx(whole.seconds)
    assert replay_plain(short).peak_bytes == replay_plain(whole).peak_bytes


@pytest.mark.parametrize(
    ("kind", "level", "batch"),
    [
        ("llama", Level.ALL_BUT_ATTENTION, 1),
        pytest.param("llama", Level.ALL, 5, marks=pytest.mark.slow),
        pytest.param("qwen3_next", Level.ALL_BUT_ATTENTION, 1, marks=pytest.mark.slow),
        pytest.param("bamba", Level.ALL, 1, marks=pytest.mark.slow),
    ],
)
def test_a_sample_of_a_layers_tiles_stands_for_all(monkeypatch, kind, level, batch):
    tracer = projection_of(config_of(kind), tile=4096, tile_layers=True).tracer
    sampled = tracer.trace(level, batch, 7 * 4096)
    monkeypatch.setattr(sampled_layers, "_TILES_THAT_RUN", 7)
    whole = tracer.trace(level, batch, 7 * 4096)
    assert not tracer.untiled_layers
    assert len(sampled.backward) < 0.7 * len(whole.backward)
    assert sampled.seconds == pytest.approx(whole.seconds, rel=0.05)
    assert replay_plain(sampled).peak_bytes == pytest.approx(replay_plain(whole).peak_bytes, rel=0.02)


def test_savings_come_in_the_order_of_their_cost():
    def order(**options):
        choices = candidates(parse_for_plan(None, options), can_stream=True)
        return [(each.tile, each.tile_layers, each.stream_weights) for each in choices]

    assert order() == [(*tiles, streams) for tiles in TILES for streams in (False, True)]
    assert order(tile=64, stream_weights=False) == [(64, False, False), (64, True, False)]
    assert order(auto=False) == [(False, False, False)]


@pytest.mark.slow
def test_each_smaller_card_gets_the_next_saving():
    sizes = {"num_hidden_layers": 6, "hidden_size": 1024, "intermediate_size": 8192, "vocab_size": 32768}
    projection, found = projection_of(config_of("llama", **sizes), seq=32768, lora_rank=4, auto=True), []
    for halvings in range(10):
        projection.hardware = replace(projection.hardware, memory=(32 << 30) >> halvings)
        projection.choose_savings(parse_for_plan(None, {}))
        found.append((projection.job.tile, projection.job.tile_layers))
    assert list(dict.fromkeys(found)) == TILES
    assert projection.job.stream_weights


@pytest.mark.slow
def test_a_video_model_is_traced_in_tiles(tmp_path):
    """Its attention goes both ways, and it also attends to a prompt."""
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 2, "num_attention_heads": 2, "text_dim": 16, "ffn_dim": 1024, "freq_dim": 16}
    diffusers.WanTransformer3DModel(**sizes).save_config(tmp_path)
    config, peaks = load_config(str(tmp_path)), []
    for tile_layers in (False, True):
        projection = projection_of(config, 1 << 17, lora_rank=4, tile=True, tile_layers=tile_layers)
        peaks.append(projection.estimator(1 << 17).fullness("recompute=all"))
    assert not projection.tracer.untiled_layers
    assert peaks[1] < 0.7 * peaks[0]


@pytest.mark.slow
def test_a_layer_that_cannot_be_tiled_is_named():
    tracer = projection_of(config_of("gpt_oss"), tile=1024, tile_layers=True).tracer
    tracer.trace(Level.ALL, 1, 4096)
    assert tracer.untiled_layers == {"GptOssDecoderLayer": "its attention has attention sinks"}


@pytest.mark.parametrize("power", [0.7, 1, 2])
@pytest.mark.parametrize("limit", [3_000, 900_000])
def test_the_search_takes_few_trials(power, limit):
    trials = []
    found = largest_size(
        lambda size: trials.append(size) or 0.2 + 0.8 * (size / limit) ** power, 0.2, 65536, 8
    )
    assert 0.99 * limit <= found <= limit
    assert len(trials) <= 6


def test_the_training_thread_binds_only_a_short_step():
    projection = projection_of(config_of("llama", hidden_size=1024, intermediate_size=4096), lora_rank=4)
    short, long = (projection.estimate("checkpoint", seq) for seq in (256, 1 << 18))
    assert short.thread_wait_seconds > short.step_seconds / 2
    assert "Bound by the training thread" in describe_thread([short])[0]
    assert not describe_thread([long])


@pytest.mark.parametrize(
    ("level", "tile", "measured"),
    [(Level.NONE, False, 0.45), (Level.ALL_BUT_ATTENTION, False, 1.15), (Level.ALL_BUT_ATTENTION, 8, 4)],
)
def test_the_training_thread_takes_as_long_as_in_its_benchmark(monkeypatch, level, tile, measured):
    """`measured` is over checkpointing's 4.1 ms for a layer, on a CPU, which launches no kernels."""
    monkeypatch.setattr("offload.planning.simulated_gpu.LAUNCH_SECONDS", 0)
    config = config_of("llama", num_hidden_layers=8)
    tracer = projection_of(config, lora_rank=8, full_logits=True, tile=tile).tracer
    assert tracer.trace(level, 1, 64).seconds / 8 == pytest.approx(measured * 4.1e-3, rel=0.1)


@pytest.mark.parametrize("name", ["Q and V", "QLoRA for all", "all weights", "with checkpointing", "TRL"])
def test_a_published_run(name):
    time, peak = published_runs.errors(next(run for run in published_runs.runs() if name in run.name))
    assert abs(time) <= 0.2
    assert abs(peak) <= 0.15
