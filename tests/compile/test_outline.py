"""An edit may spare a source its check only if it can declare nothing that a library could find."""

import pytest

from buildkit.compile.methods.clang.instantiated import macros, outline

LIBRARY = b"""#define OPEN(name) namespace name
#define END }
#define FINISH(x) x; END
#define CONFIGURED USER_CHOICE
"""
SAME = {
    "a body": "void f(int a) { a = @; }",
    "a kernel's body": "template <int N = 2> __global__ void __launch_bounds__(64) k(int* x) {\nif (N) { *x = @; } }",
    "a member's body": "namespace n { struct S { int get() const { return @; } }; }",
    "a comment": "// @ }\nint a; /* { \n @ */",
    "a body with braces in literals": "void f() { g('}', \"}\", 1'000, @); }",
    "a branch in a body": "void f() {\n#if A\n if (a) { g(@); }\n#else\n h();\n#endif\n}",
    "a loop that two branches open": "void f() {\n#if A\nwhile (a) {\n#else\nwhile (b) {\n#endif\n g(@); } }",
    "a macro with a comment": "#define RUN { /* don't } */ }\nvoid f() { RUN g(@); }",
    "a macro that only bodies use": "#define INNER g(@)\n#define RUN \\\n { INNER; }\nvoid f() { RUN }\n#undef RUN",
}
OTHER = {
    "a declaration": "void f() {}\nint g@(int);",
    "a parameter": "void f(T@ a) {}",
    "a namespace from a macro": "OPEN(lib) { int g@(int); }",
    "a namespace from the project's macro": "#define SPACE(x) namespace x\nSPACE(lib) { int g@(int); }",
    "a class with an attribute": "struct __attribute__((packed)) { int a@; } s;",
    "a function that is evaluated": "constexpr int f() { return @; }",
    "a branch of one": "constexpr int f(int a) { if (a) { return @; } return 0; }",
    "a function whose type is deduced": "auto f() { return T@(); }",
    "a body that a macro ends": "void f() { FINISH(a) int g@(int); void h() BEGIN }",
    "a body that the project's macro ends": "#define STOP } int g@(int); void h() {\nvoid f() { STOP }",
    "a body that a branch ends": "void f() {\n#if A\n} int g@(int); void h() {\n#endif\n}",
    "a body that two branches open": "void f() {\n#if A\nif (a) {\n#else\nif (b) {\n#endif\n"
    "} } int g@(int);\n#if 0\n}\n#endif",
    "a body that two branches end": "void f() {\n#if A\n} int g@(int);\n#else\n}\n#endif",
    "a body that digraphs end": "void f() { %> int g@(int); void h() <% }",
    "a raw string": 'void f() { g(R"(" { )"); } int g@(int); void h() { g(R"(" } )"); }',
    "an include in a body": 'void f() {\n#include "part@.h"\n}',
    "a pragma in a body": "void f() {\n#pragma weak g@\n}",
    "a macro that a declaration uses": "void f() {\n#define NAME g@\n}\n#define VIA NAME\nint VIA(int);",
    "a macro that a condition uses": "#define ON @\n#if ON > 1\nint g(int);\n#endif",
    "a macro that a library uses": "#define USER_CHOICE g@\nint CONFIGURED(int);",
    "a condition on the line": "// @\n#if __LINE__ > 1\n#endif",
}


def digests(text):
    opening = macros.summary(macros.definitions([LIBRARY]))
    return {outline.digest([text.replace("@", value).encode()], [], opening) for value in ("1", "2")}


@pytest.mark.parametrize("name", SAME)
def test_an_edit_that_declares_nothing_keeps_the_outline(name):
    assert len(digests(SAME[name])) == 1


@pytest.mark.parametrize("name", OTHER)
def test_any_other_changes_it(name):
    assert len(digests(OTHER[name])) == 2


def test_added_lines_keep_it():
    opening = macros.summary({})
    before, after = b"int a;\nvoid f() {\n}\n", b"// New.\n\nint a;\nvoid f() {\n  g();\n}\n"
    assert outline.digest([before], [], opening) == outline.digest([after], [], opening)
