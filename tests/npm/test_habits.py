"""What a Python or JavaScript programmer writes by habit either works or is refused."""

import math

import torch
from twins import compare


def test_constants_are_pytorchs(project):
    dtypes = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 short int long half float"
    absent = "float64 double uint16 uint32 uint64 complex64 complex128 cfloat cdouble"
    project.run(
        """
        for (const [name, dtype] of dtypes) assert.equal(torch.zeros(1, { dtype: torch[name] }).dtype, dtype);
        for (const [name, dtype] of absent)
          assert.throws(() => torch.zeros(1, { dtype: torch[name] }), RegExp(`no dtype "${dtype}"`));
        assert.deepEqual([torch.pi, torch.e, torch.inf, torch.nan], [...numbers, Infinity, NaN]);
        assert.deepEqual(torch.zeros(2).index(torch.newaxis).shape, [1, 2]);
        """,
        dtypes=[[name, str(getattr(torch, name)).removeprefix("torch.")] for name in dtypes.split()],
        absent=[[name, str(getattr(torch, name)).removeprefix("torch.")] for name in absent.split()],
        numbers=[math.pi, math.e],
    )


def test_data_is_kept_or_refused(project):
    project.run("""
        assert.deepEqual(await torch.tensor([true, 2]).tolist(), [1, 2]);
        assert.deepEqual(await torch.tensor([1n, 2.5]).tolist(), [1, 2.5]);
        assert.deepEqual(await torch.tensor(Uint32Array.of(2 ** 32 - 1)).tolist(), [2 ** 32 - 1]);
        assert.deepEqual(await torch.tensor([-128, 127.5], { dtype: "int8" }).tolist(), [-128, 127]);
        const x = torch.arange(4).view(2, 2), bytes = torch.tensor(Uint8Array.of(1, 0));
        assert.deepEqual(await Promise.all(Array.from(x, (row) => row.tolist())), [[0, 1], [2, 3]]);
        assert.equal(torch.zeros(3, 2).length, 3);
        const saved = await torch.save({ x });
        for (const [mistake, message] of [
          [() => torch.tensor([300], { dtype: "uint8" }), /300 does not fit in uint8/],
          [() => torch.tensor([NaN], { dtype: "int64" }), /NaN does not fit in int64/],
          [() => torch.full([1], 2 ** 31, { dtype: "int32" }), /does not fit in int32/],
          [() => x.masked_fill(x.gt(1), -Infinity), /-Infinity does not fit in int64/],
          [() => torch.tensor([x, x]), /stack/],
          [() => x.index(bytes), /uint8 for a mask/],
          [() => x.index_put_([bytes], x), /uint8 for a mask/],
          [() => x.index(-3), /Index -3 is out of bounds for dimension 0 with size 2/],
          [() => new nn.BatchNorm2d(2).call(torch.ones(2, 2, 2)), /a batch of 4 dimensions/],
          [() => F.interpolate(torch.ones(3, 2, 2), 4, { mode: "bilinear" }), /channels and 2 more/],
          [() => F.huber_loss(x.float(), x.float(), { delta: 0 }), /delta must be positive/],
          [() => JSON.stringify({ x }), /tolist/],
          [() => new optim.SGD(x.float()), /params must be/],
          [() => torch.load(saved, { keys: async () => false }), /cannot await/],
        ]) assert.throws(mistake, message);
    """)


def test_einsum_sums_small_integers_in_int64(project):
    cases = ["torch.einsum('ij->i', mask)", "torch.einsum('ij,k->k', whole.byte(), labels.byte())"]
    compare(project, cases, differentiates=False)
