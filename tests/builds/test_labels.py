"""What `history`, `status` and `diff` say of a build is what it is."""

NORM = "csrc/cpu/norm.cpp"


def test_a_value_that_was_not_compiled_is_an_error(cpu):
    cpu.write("csrc/unread.h", "#define UNREAD 1\n")
    cpu.rebuild("--set", "EXTRA=MARK(5)")
    assert 5 in cpu.marks()
    assert "EXTRA=MARK(5). That is in no file, and the next rebuild drops it" in cpu.run("status").stdout
    assert "no target reads" in cpu.rebuild("--set=UNREAD=2", code=2)["error"]["message"]
    cpu.cmake("target_compile_definitions(_C PRIVATE EXTRA=3)")
    for command in ("rebuild", "try"):
        assert "EXTRA was not compiled" in cpu.json(command, "--set=EXTRA=6", code=2)["error"]["message"]
    assert len(cpu.json("history")["builds"]) == 1


def test_diff_shows_both_values_of_a_variable_and_what_is_no_secret_stays_as_it_is(cpu):
    cpu.env["RAY_AUTH_MODE"] = "disabled"
    cpu.append(NORM, 'constexpr bool PER_TOKEN = false;\nconst char* mode = "disabled";')
    cpu.rebuild("--set", "PER_TOKEN=true", CXXFLAGS="-O1")
    assert cpu.json("history")["builds"][0]["values"] == {"PER_TOKEN": "true"}
    assert '+const char* mode = "disabled";' in (cpu.checkout / ".buildkit/builds/1/source.patch").read_text()
    cpu.rebuild("--set", "PER_TOKEN=true", CXXFLAGS="-O2")
    assert cpu.json("diff", 1, 2)["settings"] == [{"name": "$CXXFLAGS", "a": "-O1", "b": "-O2"}]


def test_a_rebuild_s_values_count_only_while_the_pinned_build_has_values(cpu):
    cpu.rebuild()
    cpu.rebuild("--set", "EXTRA=MARK(5)")
    for command in (["use", 1], ["rollback"]):
        cpu.run(*command)
        assert ("EXTRA" in cpu.run("status").stdout) == (command == ["rollback"])
