"""`kernels --asm` and `diff` on real device code."""

GEMM = "csrc/rocm/gemm.cu"


def test_an_edit_shows_in_the_instructions_and_in_the_diff(hip):
    hip.append(GEMM, "__global__ void probe(int* out) { *out = 0x1234; }")
    hip.rebuild()
    hip.edit(GEMM, "0x1234", "0x5678")
    hip.rebuild()
    (listing,) = hip.json("kernels", "1", "--asm", "--match=probe")["asm"]
    assert "0x1234" in listing["text"] and "s_endpgm" in listing["text"]
    lines = hip.run("kernels", "--asm", "--diff=1").stdout.splitlines()
    assert [line[0] + line[-6:] for line in lines if line[1:3] in ("v_", "s_") and line[0] != " "] == [
        "-0x1234",
        "+0x5678",
    ]
    shown = hip.run("diff", "1", "2").stdout
    assert (
        "+__global__ void probe(int* out) { *out = 0x5678; }" in shown
        and "probe  gfx90a  other code" in shown
    )
