"""Compiles small random versions of architectures that are not in the zoo, in fp16 and with dynamic shapes.

    python -m benchmarks.architectures [NAME ...] [--jobs N] [--json FILE] [--stop-after SECONDS]

Each is compared with eager in float32 at its tuned, smallest and largest shapes, and at one between. It is then
right, refused (a StrettoError), raised (any other exception) or wrong. The exit code is 1 if any is raised or wrong,
or if fewer than 95% of those that ran are right. Nothing is downloaded.
"""

import argparse
import json
import math
import multiprocessing
import sys
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import timm
import torch
import torchvision
import transformers

import stretto
from benchmarks import zoo
from stretto.runtime import bucketing
from stretto.system import cores
from tests.spoiling import left_out, spoiled_padding

TIMES_AUTOCAST, ALWAYS_ALLOWED, NEVER_ALLOWED = 3, 1e-2, 1e-1
"""Random models differ tenfold in how far rounding moves them, so an error is held against that of fp16 autocast."""
MIN_RIGHT = 0.95
POINTS = (2, 1), (1, 0), (4, 3), (3, 2)
"""The batch of each call, and which of four sizes its other dynamic axes have."""
SIDE = 96


def images(model, varies=True, side=SIDE):
    key = "pixel_values" if isinstance(model, transformers.PreTrainedModel) else "x"
    sides = [(64, 64), (96, 96), (128, 64), (128, 128)] if varies else [(side, side)] * 4
    shape = "64..128/32,64..128/32" if varies else f"{side},{side}"
    return model, lambda b, size: {key: torch.randn(b, 3, *sides[size])}, {key: f"1..4,3,{shape}"}


def text(model):
    def inputs(batch, size):
        length = (4, 16, 37, 64)[size]
        given = {"input_ids": zoo.tokens(model, batch, length), "attention_mask": zoo.mask(batch, length)}
        return given | ({"decoder_input_ids": zoo.tokens(model, batch, 2 + 3 * size)} if both else {})

    both = model.config.is_encoder_decoder
    shapes = {"input_ids": "b=1..4,n=4..64", "attention_mask": "b,n"}
    return model, inputs, shapes | ({"decoder_input_ids": "b,2..11"} if both else {})


def sound(model):
    return model, lambda b, size: {"input_values": torch.randn(b, (2000, 3000, 4321, 6000)[size])}, ["1..4,2000..6000"]


def from_timm(name, fixed=None, **options):
    """`fixed` is the side of the images, for a model that takes only one."""
    if fixed:
        return images(timm.create_model(name, img_size=fixed, **options), False, fixed)
    return images(timm.create_model(name, **options))


def from_torchvision(name, **options):
    return images(torchvision.models.get_model(name, weights=None, **options))


SMALL = {
    "vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1, "use_cache": False,
}  # fmt: skip


def from_transformers(kind, name, **settings):
    model = getattr(transformers, name)
    return kind(model(model.config_class(**SMALL | settings)))


ONE_EACH = {"depths": (1, 1, 1, 1)}
TIMM = {
    "resnetv2_50": {"layers": (1, 1, 1, 1)},
    "seresnext26d_32x4d": {"layers": (1, 1, 1, 1)},
    "res2net50_26w_4s": {"layers": (1, 1, 1, 1)},
    "resnest14d": {},
    "skresnet18": {"layers": (1, 1, 1, 1)},
    "ecaresnet26t": {"layers": (1, 1, 1, 1)},
    "test_nfnet": {},
    "test_byobnet": {},
    "tf_mobilenetv3_small_minimal_100": {},
    "lcnet_035": {},
    "cs3darknet_s": {},
    "ese_vovnet19b_dw": {},
    "convnextv2_atto": ONE_EACH,
    "inception_next_atto": ONE_EACH,
    "repvgg_a0": {},
    "pvt_v2_b0": ONE_EACH,
    "edgenext_xx_small": {"depths": (1, 1, 1, 2), "global_block_counts": (0, 0, 0, 1)},
    "mambaout_femto": ONE_EACH,
    "xcit_nano_12_p16_224": {"depth": 1},
    "deit_tiny_distilled_patch16_224": {"fixed": SIDE, "depth": 2},
    "beit_base_patch16_224": {"fixed": SIDE, "depth": 2, "embed_dim": 192},
    "eva02_tiny_patch14_224": {"fixed": 98, "depth": 2},
    "cait_xxs24_224": {"fixed": SIDE, "depth": 2},
    "mixer_s32_224": {"fixed": SIDE},
    "pit_ti_224": {"fixed": SIDE, "depth": (1, 1, 1)},
    "swinv2_tiny_window8_256": {"fixed": 128, "depths": (2, 1), "num_heads": (3, 6)},
}
TORCHVISION = {
    "googlenet": {"aux_logits": False, "init_weights": False},
    "squeezenet1_1": {},
    "resnet18": {},
    "shufflenet_v2_x0_5": {},
    "mobilenet_v2": {"inverted_residual_setting": [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]},
    "mnasnet0_5": {},
    "regnet_y_400mf": {},
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
HALVES = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
WAVES = {"conv_dim": (32, 32), "conv_stride": (10, 4), "conv_kernel": (20, 4), "num_conv_pos_embeddings": 16}
PATCHES = partial(images, varies=False), {"image_size": SIDE, "patch_size": 16}
TRANSFORMERS = {
    "RobertaForMaskedLM": (text, {}),
    "DistilBertForMaskedLM": (text, {"hidden_dim": 128}),
    "AlbertModel": (text, {"embedding_size": 32}),
    "ElectraForTokenClassification": (text, {"embedding_size": 32}),
    "DebertaV2Model": (text, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}),
    "MPNetModel": (text, {}),
    "ModernBertModel": (text, {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2}),
    "ConvBertModel": (text, {"embedding_size": 64}),
    "RoFormerModel": (text, {}),
    "CLIPTextModel": (text, {}),
    "GPTNeoXForCausalLM": (text, {}),
    "GPTJForCausalLM": (text, {"rotary_dim": 8}),
    "OPTForCausalLM": (text, {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.1}),
    "BloomForCausalLM": (text, {}),
    "FalconForCausalLM": (text, {}),
    "MistralForCausalLM": (text, GROUPED | {"sliding_window": 16}),
    "Qwen3ForCausalLM": (text, GROUPED),
    "Gemma2ForCausalLM": (text, GROUPED | {"sliding_window": 16}),
    "Phi3ForCausalLM": (text, {}),
    "Starcoder2ForCausalLM": (text, GROUPED),
    "CohereForCausalLM": (text, {}),
    "BartForConditionalGeneration": (text, HALVES | {"num_hidden_layers": 1, "init_std": 0.1}),
    "PegasusForConditionalGeneration": (text, HALVES | {"num_hidden_layers": 1, "init_std": 0.1}),
    "HubertModel": (sound, WAVES),
    "WavLMModel": (sound, WAVES),
    "SiglipVisionModel": PATCHES,
    "PoolFormerModel": (images, ONE_EACH),
    "FocalNetModel": (images, ONE_EACH | {"embed_dim": 32, "hidden_sizes": [32, 64, 128, 256]}),
    "YolosForObjectDetection": (PATCHES[0], {"image_size": (SIDE, SIDE), "num_detection_tokens": 8}),
    "SegformerForSemanticSegmentation": (images, ONE_EACH | {"num_attention_heads": (1, 2, 5, 8)}),
}
ARCHITECTURES = (
    {f"timm/{name}": partial(from_timm, name, **options) for name, options in TIMM.items()}
    | {f"torchvision/{name}": partial(from_torchvision, name, **options) for name, options in TORCHVISION.items()}
    | {f"transformers/{name}": partial(from_transformers, kind, name, **s) for name, (kind, s) in TRANSFORMERS.items()}
)


@dataclass
class Result:
    name: str
    verdict: str = "right"
    message: str = ""
    error: float = 0.0
    autocast_error: float = 0.0
    seconds: float = 0.0
    engines: int = 0
    notes: list[str] = field(default_factory=list)
    """Fallbacks, and buckets that were left out."""

    def __str__(self):
        errors = f"error {self.error:.1e} (autocast {self.autocast_error:.1e})"
        figures = f"{self.seconds:3.0f} s  {errors}  engines {self.engines}"
        return f"{self.verdict:8}{self.name:48}{figures}  {'; '.join(filter(None, [self.message, *self.notes]))}"


def lively(model, inputs):
    """Many layers start at zero or near it, and would hide whatever comes before them."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            parameter.uniform_(0.1, 0.5) if parameter.ndim == 1 else parameter.normal_(0, 0.1)
    norms = [module for module in model.eval().modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for module in norms:
        module.train().momentum = None
    if norms:
        model(**zoo.on_device(**inputs(16, 1)))
    return model.eval()


def error_of(actual, expected, other):
    """As a share of an output's largest element, or if that is less, of how far the `other` result is from it."""
    errors = []
    for got, want, moved in zip(*map(zoo.tensors_in, (actual, expected, other)), strict=True):
        scale = min(want.abs().max(), (want - moved).abs().max())
        errors.append(
            float(((got - want).abs().max() / scale).nan_to_num(math.inf)) if got.shape == want.shape else math.inf
        )
    return max(errors)


def compare(result, model, inputs, shapes):
    model = lively(model.to(zoo.DEVICE), inputs)
    fast = stretto.compile(model, (), zoo.on_device(**inputs(*POINTS[0])), shapes=shapes, precision="fp16", cache=False)
    result.engines = len(fast.report.engines)
    result.notes = [*dict.fromkeys(f"{f.op}: {f.reason}" for f in fast.report.fallbacks), *left_out(fast)]
    for point in POINTS:
        call, other = (zoo.on_device(**inputs(*point)) for _ in range(2))
        with spoiled_padding(fast):
            actual = fast(**call)
        with torch.autocast(zoo.DEVICE.type, torch.float16):
            rounded = model(**call)
        eager = model(**call), model(**other)
        result.error = max(result.error, error_of(actual, *eager))
        result.autocast_error = max(result.autocast_error, min(error_of(rounded, *eager), 1))
    if result.error > min(max(TIMES_AUTOCAST * result.autocast_error, ALWAYS_ALLOWED), NEVER_ALLOWED):
        result.verdict = "wrong"


def measure(name):
    bucketing.MAX_FIRST = 2
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "There is no usable GPU")
    result, start = Result(name), time.perf_counter()
    try:
        with torch.no_grad():
            compare(result, *ARCHITECTURES[name]())
    except stretto.StrettoError as error:
        result.verdict, result.message = "refused", " ".join(str(error).split())
    except Exception as error:
        traceback.print_exc()
        result.verdict, result.message = "raised", " ".join(repr(error).split())
    result.seconds = time.perf_counter() - start
    return result


def measure_all(names, jobs, deadline):
    """Each job has a process, which is replaced after anything that may have broken its CUDA context."""
    spawn, idle = multiprocessing.get_context("spawn"), SimpleQueue()
    start = partial(ProcessPoolExecutor, 1, spawn, torch.set_num_threads, (max(1, cores() // jobs),))

    def one(name):
        if time.monotonic() > deadline:
            return Result(name, "not run")
        process = idle.get()
        try:
            result = process.submit(measure, name).result()
        except BrokenProcessPool:
            result = Result(name, "raised", "its process died")
        print(result, flush=True)
        if result.verdict in ("raised", "refused"):
            process.shutdown()
            process = start()
        idle.put(process)
        return result

    for _ in range(jobs):
        idle.put(start())
    with ThreadPoolExecutor(jobs) as threads:
        return list(threads.map(one, names))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"parts of names among: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many models to run at once")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every result here")
    parser.add_argument("--stop-after", type=float, default=math.inf, metavar="SECONDS", help="start no more then")
    options = parser.parse_args()
    if unknown := [part for part in options.names if not any(part.lower() in name.lower() for name in ARCHITECTURES)]:
        parser.error(f"no model is named like {unknown}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    names = [name for name in ARCHITECTURES if any(part.lower() in name.lower() for part in options.names or [""])]
    start = time.monotonic()
    results = measure_all(names, options.jobs, start + options.stop_after)
    counts = Counter(result.verdict for result in results)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the evaluator"
    print(
        ", ".join(f"{n} {verdict}" for verdict, n in counts.items()),
        f"on {device}, in {time.monotonic() - start:.0f} s",
    )
    if options.json:
        rows = [asdict(result) | {"error": result.error if math.isfinite(result.error) else None} for result in results]
        options.json.write_text(json.dumps({"device": device, "counts": counts, "results": rows}, indent=2) + "\n")
    ran = len(results) - counts["not run"]
    return bool(counts["raised"] or counts["wrong"] or not ran or counts["right"] < MIN_RIGHT * ran)


if __name__ == "__main__":
    sys.exit(main())
