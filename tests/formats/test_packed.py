import struct

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.errors import Error
from pyllm.formats import BF16, DECODER, alternating, open_folder
from tests.support.models import write_gguf

EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"
UP = "model.layers.0.mlp.up_proj"
MXFP4 = {"quant_method": "mxfp4"}
PLAIN = DECODER.extend("test", {"llama": {}})
PACKED = PLAIN.extend(
    "test",
    {"llama": {}},
    quantizations=["mxfp4"],
    blocks={"mlp.experts.gate_up_proj_blocks": alternating("gate", "up")},
)


def random_bytes(*shape, low=0, high=256):
    return np.random.default_rng(0).integers(low, high, shape, np.uint8)


def test_mxfp4_has_the_values_that_transformers_gives(transformers, write_folder):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = random_bytes(3, 6, 2, 16), random_bytes(3, 6, 2, low=110, high=140)
    folder = write_folder({f"{EXPERTS}_blocks": blocks, f"{EXPERTS}_scales": scales}, quantization_config=MXFP4)
    tensors = open_folder(folder, PACKED).tensors
    assert set(tensors) == {"token_embd.weight", "blk.0.gate", "blk.0.up"}
    expected = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales)).float().numpy()
    for first, name in enumerate(["blk.0.gate", "blk.0.up"]):
        assert tensors[name].shape == (3, 3, 64)
        values = gguf.quants.dequantize(tensors[name].read(), gguf.GGMLQuantizationType(tensors[name].type.code))
        assert np.array_equal(values, expected.swapaxes(1, 2)[:, first::2])


@pytest.mark.parametrize(
    ("table", "config", "scales", "cause"),
    [
        (PLAIN, MXFP4, (1, 2, 2), "method 'mxfp4'"),
        (PACKED, None, (1, 2, 2), "'U8'.*no 'quantization_config'"),
        (PACKED, MXFP4, None, "lacks its scales.*gate_up_proj_scales"),
        (PACKED, MXFP4, (1, 2, 3), "gate_up_proj_blocks.*16 bytes"),
    ],
)
def test_bad_mxfp4(write_folder, table, config, scales, cause):
    tensors = {f"{EXPERTS}_blocks": random_bytes(1, 2, 2, 16), f"{EXPERTS}_scales": scales and random_bytes(*scales)}
    with pytest.raises(Error, match=cause):
        open_folder(write_folder(tensors, quantization_config=config), table)


@pytest.fixture
def write_fp8(transformers, write_folder):
    """Writes a matrix of every finite code. Returns the folder, and the codes and scales as torch sees them."""
    import torch
    from safetensors.torch import save_file

    def write(tile, grid):
        folder = write_folder(quantization_config={"quant_method": "fp8", "weight_block_size": tile})
        codes = np.resize([code for code in range(256) if code % 128 != 127], (20, 40)).astype(np.uint8)
        codes = torch.from_numpy(codes).view(torch.float8_e4m3fn)
        scales = torch.rand(grid, generator=torch.Generator().manual_seed(0))
        tensors = {f"{UP}.weight": codes, f"{UP}.weight_scale_inv": scales, f"{UP}.activation_scale": torch.ones(())}
        save_file(tensors, folder / "model.safetensors")
        return folder, codes, scales

    return write


@pytest.mark.parametrize(("tile", "grid"), [([8, 16], (3, 3)), ([128, 8], (1, 5)), (None, ())])
def test_fp8_has_the_values_that_torch_gives(write_fp8, tile, grid):
    folder, codes, scales = write_fp8(tile, grid)
    if tile:
        scales = scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[:20, :40]
    (tensor,) = open_folder(folder, PLAIN).tensors.values()
    assert (tensor.name, tensor.type) == ("blk.0.ffn_up.weight", BF16)
    assert np.array_equal(tensor.to_float32(), (codes.float() * scales).bfloat16().float().numpy())


@pytest.mark.parametrize(("tile", "cause"), [([8, 8], "weight_scale_inv.*each tile"), ([0, 8], "weight_block_size")])
def test_bad_fp8(write_fp8, tile, cause):
    with pytest.raises(Error, match=cause):
        open_folder(write_fp8(tile, (3, 3))[0], PLAIN)


def test_gguf_s_fp8_matrices_run_as_their_values(tmp_path):
    torch = pytest.importorskip("torch")
    values = torch.randn(96, 64, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    name, scale = (
        "blk.0.ffn_up.weight",
        {"blk.0.ffn_up.scale": np.float32([0.125]), "blk.0.ffn_up.input_scale": np.float32([3])},
    )
    exact = gguf.quantize(values.float().numpy() * 0.125, gguf.GGMLQuantizationType.BF16)
    expected = write_gguf(tmp_path / "floats.gguf", tensors={name: (exact, "BF16")})
    path = write_gguf(tmp_path / "fp8.gguf", tensors={name: values.view(torch.int8).numpy(), **scale})
    entry = name.encode() + struct.pack("<IQQ", 2, 64, 96)  # The gguf package knows no FP8, so it wrote I8.
    path.write_bytes(path.read_bytes().replace(entry + struct.pack("<I", 24), entry + struct.pack("<I", 43)))
    np.testing.assert_array_equal(*(pyllm.load(each).context().decode([1, 2, 3]) for each in (path, expected)))
