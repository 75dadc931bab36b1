"""The pieces that generated programs are made of.

Each takes a random source, a name `n` that is its own, and a number `v` that an edit may change.
It returns `early` code, which may land on either side of a draft's header, and `late` code for the source.
"""

from typing import NamedTuple

from tests.accelerate import later_code


class Piece(NamedTuple):
    early: str
    late: str
    # Directives ahead of the first library, and those after it.
    before: str = ""
    between: str = ""


def kernel(name, body, attributes=""):
    return f"__global__ {attributes} void {name}(float* x, int k, const void** p) {{ {body} }}\n"


def device_variable(pick, n, v):
    space = pick(["__constant__", "__device__"])
    declaration, name = pick(
        [
            (f"static {space} float {n}[4];", n),
            (f"inline {space} float {n}[4];", n),
            (f"{space} float {n}[4] = {{1, 2}};", n),
            (f"namespace {{ {space} float {n}[4]; }}", n),
            (f"static {space} const float {n}[4] = {{1, 2, 3, 4}};", n),
            (f"template <class T> {space} T {n}[4];", f"{n}<float>"),
        ]
    )
    start = pick(["inline", "static", "template <class = void>", None])
    setter = f"{start} void set_{n}(const float* from) {{ hipMemcpyToSymbol({name}, from, 16); }}"
    setter = pick(
        [
            setter,
            setter,
            f"\n#ifndef __HIP_DEVICE_COMPILE__\n{setter}\n#else\nvoid set_{n}(const float*);\n#endif",
        ]
    )
    call = f"void call_{n}(const float* from) {{ set_{n}(from); }}\n"
    kernels = "".join(
        kernel(f"use_{n}_{i}", f"x[k] *= {name}[k & 3] + {v + i};") for i in range(pick([1, 2]))
    )
    return Piece(declaration + (setter if start else ""), kernels + (pick([call, call, ""]) if start else ""))


def shared_address(pick, n, v):
    early, address = pick(
        [
            (f"static __device__ const int {n}[3] = {{4, 5, 6}};", n),
            (f"static __device__ float {n}(float a) {{ return a * a; }}", f"(const void*)&{n}"),
            (
                f"__device__ inline const int* {n}() {{ static const int t[2] = {{7, 8}}; return t; }}",
                f"{n}()",
            ),
            (f"struct {n} {{ static constexpr int t[2] = {{7, 9}}; }};", f"{n}::t"),
            (f'__device__ inline const char* {n}() {{ return "{n}"; }}', f"{n}()"),
        ]
    )
    late = kernel(f"store_{n}", f"*p = {address};") + kernel(f"match_{n}", f"x[0] = (*p == {address}) * {v};")
    return Piece(early, late)


def shared_helper(pick, n, v):
    start = pick(
        ["inline", "static", "", "template <class = void>", "inline __attribute__((always_inline))"] * 2
        + ["__attribute__((noinline))"]
    )
    rounds = pick([1, 3, 3, 130])
    body = "".join(f"a = a * x[(k + {i}) * step] / (x[{i}] + {i + 2}); " for i in range(rounds))
    early = f"{start} __device__ float {n}(const float* x, int k, int step) {{ float a = 1; {body} return a * a; }}"
    callee = n
    if pick([False, True]):
        callee = f"via_{n}"
        early += (
            f"\n__device__ inline float {callee}(const float* x, int k, int s) {{ return {n}(x, k + 1, s); }}"
        )
    calls = (f"{pick([n, callee])}(x, k, {pick(['1', '1', '4', 'k'])})" for _ in range(pick([1, 2, 2, 3])))
    return Piece(
        early,
        "".join(
            kernel(f"call_{n}_{i}", f"x[0] = {call} + x[{v if i else 1}];") for i, call in enumerate(calls)
        ),
    )


def shared_memory(pick, n, v):
    use = f"{n}[k] = a; __builtin_amdgcn_s_barrier(); return {n}[63 - k];"
    start = pick(["inline", "inline", "__attribute__((noinline))"])
    outside = pick(
        [
            "",
            f"__shared__ float {n}[64];",
            f"static __shared__ float {n}[64];",
            f"extern __shared__ float {n}[];",
        ]
    )
    inside = "" if outside else f"__shared__ float {n}[64];"
    early = f"{outside}\n{start} __device__ float swap_{n}(float a, int k) {{ {inside} {use} }}"
    own = f"__shared__ double own[{v}]; own[k] = x[1]; __builtin_amdgcn_s_barrier(); x[2] = own[k ^ 1];"
    second = pick([f"x[0] = swap_{n}(x[3], k);", f"{n}[k] = x[0];" if outside else ""])
    return Piece(early, kernel(f"a_{n}", f"x[k] = swap_{n}(x[k], k); {own}") + kernel(f"b_{n}", second + own))


def launch_bounds(pick, n, v):
    early = f"""typedef float {n}4 __attribute__((ext_vector_type(4)));
template <int N> __device__ inline {n}4 {n}(const {n}4* from, int k) {{
  {n}4 held[N], sum = 0;
  for (int i = 0; i < N; ++i) held[i] = from[64 * i + k];
  for (int j = 0; j < k; ++j) for (int i = 0; i < N; ++i) sum = sum * held[i] + held[(i + 1) % N];
  return sum;
}}"""
    late = ""
    for i in range(2):
        bounds = (
            f"amdgpu_flat_work_group_size(1, {pick([64, 256, 1024])}), amdgpu_waves_per_eu({pick([1, 4])})"
        )
        body = f"*({n}4*)x = {n}<{pick([2, 12])}>(({n}4*)x + {v}, k + __builtin_amdgcn_workitem_id_x());"
        late += kernel(f"bound_{n}_{i}", body, f"__attribute__(({bounds}))")
    return Piece(early, late)


def arithmetic(pick, n, v):
    pragma = pick(["", "", '_Pragma("clang fp contract(off)")', '_Pragma("clang fp reassociate(on)")'])
    call = pick(["__builtin_sqrtf(b)", "__builtin_exp2f(b)", "1 / b", "__builtin_fmaxf(a, b)"])
    early = f"__device__ inline float {n}(float a, float b) {{ {pragma} return a * b + {call} * a + 2; }}"
    return Piece(early, kernel(f"sum_{n}", f"for (int i = 0; i < k; ++i) x[i] = {n}(x[i], x[i + {v}]);"))


def kernel_template(pick, n, v):
    early = f"""template <class F> __global__ void {n}(float* x, F f) {{ x[0] = f(x[1]); }}
inline void launch_{n}(float* x) {{ {n}<<<dim3(), dim3()>>>(x, [] __device__ (float a) {{ return a * 3; }}); }}"""
    own = f"{n}<<<dim3(), dim3()>>>(x, [] __device__ (float a) {{ return a + {v}; }});"
    return Piece(early, f"void run_{n}(float* x) {{ {pick(['', f'launch_{n}(x);'])} {own} }}\n")


def device_dispatch(pick, n, v):
    early = f"""struct {n} {{ __device__ virtual float get(float a) const {{ return a + 1; }} }};
__device__ inline float twice_{n}(float a) {{ return 2 * a; }}"""
    call = pick(
        [
            f"{n}().get(x[1])",
            f"twice_{n}(x[1])",
            f"((const {n}*)*p)->get(x[1])",
            f"((float (*)(float))*p)({v})",
        ]
    )
    return Piece(early, kernel(f"send_{n}", f"x[0] = {call} * {v}; p[1] = (const void*)&twice_{n};"))


def late_declaration(pick, n, v):
    tag = f"struct {n} {{}};\n"
    relay = f"template <class T> BOTH {pick(['int', 'int', 'auto'])} relay_{n}(T t) {{ return CHOICE; }}\n"
    relay += f"BOTH inline int first_{n}() {{ return relay_{n}({n}()); }}"
    early, choice, late = pick(
        [
            (
                f"template <class T> BOTH int name_{n}(T, long) {{ return 1; }}\n",
                f"name_{n}(t, 0)",
                f"BOTH inline int name_{n}({n}, int) {{ return {v}; }}",
            ),
            (
                f"template <class T> struct Size{n} {{ static const int is = 1; }};\n",
                f"Size{n}<T*>::is",
                f"template <class T> struct Size{n}<T*> {{ static const int is = {v}; }};",
            ),
            (
                f"template <class T> BOTH int rank_{n}(T) {{ return 1; }}\n",
                f"rank_{n}(t)",
                f"template <class T> BOTH int rank_{n}(T*) {{ return {v}; }}",
            ),
        ]
    )
    late += f"\nint host_{n}() {{ return first_{n}(); }}\nKERNEL(pick_{n}, first_{n}())\n"
    return Piece(tag + early + relay.replace("CHOICE", choice), late)


def after_a_template(pick, n, v):
    case = pick([*later_code.WITHIN_REACH.values(), *[*later_code.OUT_OF_REACH.values()] * 3])
    return Piece(*case.texts(v))


def virtual_member(pick, n, v):
    early = f"""struct Tag{n} {{}};
template <class T> int side_{n}(T, long) {{ return 1; }}
template <class T> struct {n} {{ virtual int area() {{ return side_{n}(T(), 0); }} virtual ~{n}() {{}} }};
inline {n}<Tag{n}>* make_{n}() {{ return new {n}<Tag{n}>; }}"""
    late = pick(
        [f"inline int side_{n}(Tag{n}, int) {{ return {v}; }}", f"struct Own{n} : {n}<int> {{}} own_{n};"]
    )
    return Piece(early, f"{late}\nvoid* host_{n}() {{ return make_{n}(); }}\n")


def pragma_state(pick, n, v):
    opened, closed = pick(
        [
            ("pack(push, 1)", "pack(pop)"),
            ("pack(push, 1)", "pack(pop)"),
            ("pack(2)", "pack()"),
            ("GCC visibility push(hidden)", "GCC visibility pop"),
            ('GCC push_options\n#pragma GCC optimize("O0")', "GCC pop_options"),
            ("clang fp contract(off)", "clang fp contract(fast)"),
            ("clang optimize off", "clang optimize on"),
            (f'push_macro("M{n}")\n#undef M{n}\n#define M{n} 3', f'pop_macro("M{n}")'),
        ]
    )
    use = (
        f"struct {n} {{ char c; int i; }};\nfloat host_{n}(float a) {{ return a * a + sizeof({n}) * {v}; }}\n"
    )
    early, after = (
        f"#define M{n} 2\n#pragma {opened}\nstruct Inner{n} {{ char c; int i; }};\n",
        f"int macro_{n} = M{n};\n",
    )
    close = f"#pragma {closed}\n"
    return pick([Piece(early + close, use + after), Piece(early, use + close + after)])


def macros(pick, n, v):
    early = f"""#ifndef WIDTH_{n}
#define WIDTH_{n} 4
#endif
#define SEEN_{n}
BOTH inline int {n}() {{ return WIDTH_{n} * 100 + __COUNTER__ + __LINE__; }}
template <class T> const char* file_{n}(T, const char* at = __builtin_FILE()) {{ return at ? at : __FILE__; }}"""
    before = pick(["", f"#define WIDTH_{n} 8\n", f"#ifndef SEEN_{n}\n#  define EARLY_{n} 1\n#endif\n"])
    between = pick(["", f"#undef WIDTH_{n}\n#define WIDTH_{n} 5 /* two\nlines */\n"])
    total = f"{n}() + WIDTH_{n} + __COUNTER__ + __LINE__ * {v}"
    late = f"#ifdef EARLY_{n}\nint early_{n} = 1;\n#endif\nint host_{n}() {{ return {total}; }}\n"
    late += f"const char* where_{n}() {{ return file_{n}(0); }}\nKERNEL(count_{n}, {total})\n"
    return Piece(early, late, before, between)


def initialisers(pick, n, v):
    early = f"""int next_{n}();
{pick(["static", "inline"])} int first_{n} = next_{n}();
template <class T> struct {n} {{ static int value; }};
template <class T> int {n}<T>::value = next_{n}();
inline auto lambda_{n} = [](int a) {{ static int calls; return a + ++calls; }};
inline int get_{n}() {{ return {n}<char>::value; }}"""
    late = f"static int second_{n} = lambda_{n}(first_{n}) + {n}<int>::value + {v};\n"
    return Piece(early, late + f"int host_{n}() {{ return second_{n} + {pick([f'get_{n}()', '0'])}; }}\n")


def dormant_code(pick, n, v):
    early = f"""template <int N> struct Size{n} {{ static const int is = N; }};
__device__ inline int step_{n}(int a) {{ return a + 1; }}
#define JOIN_{n}(a, b) a##b
#define HERE_{n} __LINE__
struct At{n} {{ static constexpr int current(int line = __builtin_LINE()) {{ return line; }}; }};
"""
    line = pick([f"x[0] = {v};", f"x[0] = Size{n}<{v}>::is;", f"x[0] = {' + '.join(['__COUNTER__'] * v)};"])
    line += pick(["", "\n  x[2] += 1;" * v])
    start = pick(["template <class T>", "template <class T>", "template <class T>", ""])
    code = f"{start}\n__global__ void {n}({'T' if start else 'int'}* x) {{\n  x[1] = step_{n}(1);\n  {line}\n}}\n"
    condition = pick([None, None, "defined(__HIP_DEVICE_COMPILE__)", "defined(__gfx906__)", "0"])
    if condition:
        code = f"#if {condition}\n{code}#else\n{start} __global__ void {n}({'T' if start else 'int'}* x) {{}}\n#endif\n"
    below = pick(["0", "0", f"HERE_{n}", f"At{n}::current()"])
    code += f"KERNEL(below_{n}, {below})\nint host_below_{n}() {{ return {below}; }}\n"
    name = pick([None, None, n, f"JOIN_{n}({n[:1]}, {n[1:]})"])
    late = f"KERNEL(count_{n}, __COUNTER__)\n"
    late += f"void run_{n}(int* x) {{ {name}<<<dim3(), dim3()>>>(x); }}\n" if name else ""
    return Piece(early + code, late)


def twin_lambdas(pick, n, v):
    start = pick(["constexpr", "static constexpr", "inline constexpr"])
    late = f"{start} auto shifted_{n} = [](int x) {{ return x + {v}; }};\n"
    late += f"KERNEL(both_{n}, twice_{n}(x[1]) * shifted_{n}(x[2]))\n"
    return Piece(f"{start} auto twice_{n} = [](int x) {{ return 2 * x; }};", late)


def assembly(pick, n, v):
    first, second = pick(
        [
            (f"again_{n}: s_nop {v}", f"again_{n}: s_nop 1"),
            (f"again_{n}_%=: s_nop {v}", f"again_{n}_%=: s_nop 1"),
            (f".set width_{n}, {v}", f"s_nop width_{n}"),
            (f".macro s_sleep n\\ns_nop {v}\\n.endm", "s_sleep 1"),
            (f"s_nop {v} ; no: label", "s_nop 1"),
        ]
    )
    early = f'__device__ inline void {n}() {{ asm volatile("{first}" ::); }}'
    return Piece(early, kernel(f"a_{n}", f"{n}();") + kernel(f"b_{n}", f'asm volatile("{second}" ::);'))


def loop_hint(pick, n, v):
    severity = pick(["error", "warning", "ignored"])
    loop = (
        f'_Pragma("clang loop unroll(full)") for (int i = 0; i < {pick(["k", "4"])}; ++i) x[i] += x[i + {v}];'
    )
    late = f'#pragma clang diagnostic push\n#pragma clang diagnostic {severity} "-Wpass-failed"\n'
    return Piece("", late + kernel(f"loop_{n}", loop) + "#pragma clang diagnostic pop\n")


ACROSS_KERNELS = [twin_lambdas, assembly, assembly, loop_hint]
CXX = [late_declaration, virtual_member, pragma_state, macros, initialisers]
DEVICE = [
    device_variable,
    shared_address,
    shared_helper,
    shared_memory,
    launch_bounds,
    arithmetic,
    kernel_template,
]
HIP = [*CXX, *DEVICE, *DEVICE, device_dispatch]
CUDA = [*CXX, device_variable, shared_address, shared_helper, shared_memory, kernel_template, device_dispatch]
