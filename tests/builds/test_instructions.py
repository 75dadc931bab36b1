"""`kernels --asm`, `diff` and `export` on real device code."""

GEMM = "csrc/rocm/gemm.cu"


def test_an_edit_shows_in_the_instructions_and_an_export_is_for_its_arch(hip):
    hip.append(GEMM, "__global__ void probe(int* out) { while (*(volatile int*)out); *out = 0x1234; }")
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
    assert "+__global__ void probe(int* out) { while (*(volatile int*)out); *out = 0x5678; }" in shown
    assert "probe  gfx90a  other code" in shown

    report = hip.json("export", "1", "-o", hip.root)
    assert report["unconfirmed"] and "unconfirmed" in report["stderr"]
    assert "another arch: gfx90a" in hip.run("use", report["path"], "--arch=gfx906", code=2).stderr
    hip.run("restore")
    assert hip.json("use", report["path"])["build"] == 1
