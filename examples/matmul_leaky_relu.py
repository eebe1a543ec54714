"""leaky_relu(a @ b + bias), for float16 matrices whose sizes are multiples of 16. Each base tile
goes from the cube unit to the vector unit without a visit to global memory."""

import asc
import asc.lib.host as host
import asc.lib.runtime as rt
import torch

SLOPE = 0.01
FLOAT_BYTES = 4
FLOATS_PER_BLOCK = 32 // FLOAT_BYTES


@asc.jit
def tensor_at(address: asc.GlobalAddress) -> asc.GlobalTensor:
    tensor = asc.GlobalTensor()
    tensor.set_global_buffer(address)
    return tensor


@asc.jit
def matmul_leaky_relu_kernel(
    a: asc.GlobalAddress,
    b: asc.GlobalAddress,
    bias: asc.GlobalAddress,
    c: asc.GlobalAddress,
    workspace: asc.GlobalAddress,
    tiling: asc.adv.TCubeTiling,
) -> None:
    share_row, share_column = divmod(asc.get_block_idx(), tiling.n // tiling.single_core_n)
    top, left = share_row * tiling.single_core_m, share_column * tiling.single_core_n

    gm, nd = asc.TPosition.GM, asc.CubeFormat.ND
    product = asc.adv.Matmul(
        a=asc.adv.MatmulType(gm, nd, asc.float16),
        b=asc.adv.MatmulType(gm, nd, asc.float16),
        c=asc.adv.MatmulType(asc.TPosition.VECCALC, nd, asc.float32),
        bias=asc.adv.MatmulType(gm, nd, asc.float32),
    )
    pipe = asc.TPipe()
    asc.adv.register_matmul(pipe, workspace, product, tiling)
    product.set_tensor_a(tensor_at(a + top * tiling.k_a))
    product.set_tensor_b(tensor_at(b + left))
    product.set_bias(tensor_at(bias + left))

    tile_size = tiling.base_m * tiling.base_n
    outputs = asc.TQue(asc.TPosition.VECOUT, 1)
    pipe.init_buffer(outputs, 1, tile_size * FLOAT_BYTES)
    tile_rows = asc.DataCopyParams(
        block_count=tiling.base_m,
        block_len=tiling.base_n // FLOATS_PER_BLOCK,
        dst_stride=(tiling.n - tiling.base_n) // FLOATS_PER_BLOCK,
    )

    # The tiling says FIRSTN, so the tiles come row by row.
    for row in range(top, top + tiling.single_core_m, tiling.base_m):
        for column in range(left, left + tiling.single_core_n, tiling.base_n):
            product.iterate()
            tile = outputs.alloc_tensor(asc.float32)
            product.get_tensor_c(tile, en_sequential_write=True)
            asc.leaky_relu(tile, tile, SLOPE, tile_size)
            outputs.en_que(tile)

            tile = outputs.de_que(asc.float32)
            asc.data_copy(tensor_at(c + row * tiling.n + column), tile, tile_rows)
            outputs.free_tensor(tile)
    product.end()


def find_tiling(m: int, n: int, k: int) -> asc.adv.TCubeTiling:
    platform = host.get_ascendc_platform()
    search = host.MultiCoreMatmulTiling(platform)
    search.set_dim(platform.get_core_num_aic())
    search.set_shape(m, n, k)
    search.set_traverse(host.MatrixTraverse.FIRSTN)
    gm, nd = host.TPosition.GM, host.CubeFormat.ND
    search.set_a_type(gm, nd, host.DataType.DT_FLOAT16)
    search.set_b_type(gm, nd, host.DataType.DT_FLOAT16)
    search.set_c_type(host.TPosition.VECCALC, nd, host.DataType.DT_FLOAT)
    search.set_bias_type(gm, nd, host.DataType.DT_FLOAT)
    search.enable_bias(True)
    tiling = asc.adv.TCubeTiling()
    search.get_tiling(tiling)
    return tiling


def matmul_leaky_relu(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    tiling = find_tiling(m, n, k)
    c = torch.empty(m, n, device=a.device)
    workspace = torch.empty(16 << 20, dtype=torch.uint8, device=a.device)
    launch = matmul_leaky_relu_kernel[tiling.used_core_num, rt.current_stream()]
    launch(a, b, bias, c, workspace, tiling)
    return c


if __name__ == "__main__":
    a = torch.randn(1024, 256, dtype=torch.float16, device="npu")
    b = torch.randn(256, 640, dtype=torch.float16, device="npu")
    bias = torch.randn(640, device="npu")
    expected = torch.nn.functional.leaky_relu(a.float() @ b.float() + bias, SLOPE)
    print("largest error:", (matmul_leaky_relu(a, b, bias) - expected).abs().max().item())
