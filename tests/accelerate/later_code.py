"""Code that follows a library which has used its own template, `relay`, and may or may not change what that does."""

from typing import NamedTuple

LIBRARY = """struct Tag {{}};
enum Kind {{ KIND }};
template <class T> T&& made();
{declarations}
template <class T> BOTH int relay(T t) {{ {body}; }}
BOTH inline int relayed() {{ return relay({argument}); }}
"""
USE = "\nint on_host() { return relayed() + VALUE; }\nKERNEL(on_device, relayed() + VALUE)\n"


class Case(NamedTuple):
    declarations: str
    body: str
    later: str
    argument: str = "Tag()"

    def texts(self, value):
        """The library's, and the source's."""
        return LIBRARY.format(**self._asdict()), (self.later + USE).replace("VALUE", str(value))


FALLBACK, CALL = "template <class T> BOTH int choose(T, long) { return 1; }", "return choose(t, 0)"
SIZE, READ = "template <class T> struct Size { static const int is = 1; };", "return Size<T*>::is"
BETTER = "BOTH inline int choose(Tag, int) { return VALUE; }"


def can(expression):
    """Declarations and a body that give 7 if the expression compiles."""
    return (
        f"template <class T> BOTH auto can(T t, int) -> decltype({expression}, 0) {{ return 7; }}\n"
        "template <class T> BOTH int can(T, long) { return 1; }",
        "return can(t, 0)",
    )


def with_operator(constructor):
    return f"struct Late {{ {constructor} }};\nBOTH inline int operator+(Late, Late) {{ return 0; }}"


def becoming_anything(conversion, before=""):
    return Case(
        f"{before}struct Any {{ {conversion}; }};\n{can('t + t')[0]}", can("")[1], with_operator(""), "Any()"
    )


def evaluating(declaration, expression, later):
    """The library declares something, and tests whether the expression is a constant."""
    declarations, body = can(f"Number<{expression}>()")
    return Case(f"{declaration};\ntemplate <int> struct Number {{}};\n{declarations}", body, later)


def extern(later):
    """The library has used `twice(int)`, which a plain compile inlines unless it is declared `extern`."""
    library = "template <class T> int twice(T) { return 2; }\ninline int first() { return twice(0); }\n"
    return Case(library + "#define OUTSIDE extern", "return 1", later + "\nint second() { return first(); }")


# With the library's templates instantiated ahead, each gives other code, or an error.
WITHIN_REACH = {
    "an overload": Case(FALLBACK, CALL, BETTER),
    "an overload with C linkage": Case(FALLBACK, CALL, f'extern "C" {{ {BETTER} }}'),
    "an overload in an inline namespace": Case(FALLBACK, CALL, f"inline namespace late {{ {BETTER} }}"),
    "an overload by a using-declaration": Case(
        FALLBACK, CALL, f"namespace late {{ {BETTER} }}\nusing late::choose;"
    ),
    "an overload in the library's namespace": Case(
        f"namespace lib {{ struct Inner {{}}; }}\n{FALLBACK}",
        CALL,
        f"namespace lib {{ {BETTER.replace('Tag', 'Inner')} }}",
        "lib::Inner()",
    ),
    "an overload from a macro": Case(
        f"{FALLBACK}\n#define PASTE(a) a##ose", CALL, BETTER.replace("choose", "PASTE(cho)")
    ),
    "an overload for a virtual member": Case(
        f"{FALLBACK}\ntemplate <class T> struct Shape {{ BOTH virtual int area() {{ return choose(T(), 0); }} }};\n"
        "inline void* shape() { return new Shape<Tag>; }",
        "return 1",
        f"{BETTER}\nvoid* made_shape() {{ return shape(); }}",
    ),
    "a partial specialisation": Case(
        SIZE, READ, "template <class T> struct Size<T*> { static const int is = VALUE; };"
    ),
    "a specialisation of a class": Case(
        SIZE, READ, "template <> struct Size<Tag*> { static const int is = VALUE; };"
    ),
    "a specialisation of a function": Case(
        FALLBACK, CALL, "template <> BOTH int choose(Tag, long) { return VALUE; }"
    ),
    "a specialisation of a variable": Case(
        "template <class T> constexpr int size = 1;",
        "return size<T*>",
        "template <class T> constexpr int size<T*> = VALUE;",
    ),
    "the definition of a class": Case(
        f"struct Open;\n{can('sizeof(*t)')[0]}", can("")[1], "struct Open { int field; };", "(Open*)0"
    ),
    "the definition of a template that was made a friend": Case(
        f"template <class> struct Open;\n{can('sizeof(Open<T>)')[0]}",
        can("")[1],
        "struct Late { template <class> friend struct Open; };\ntemplate <class> struct Open {};",
    ),
    "a specialisation for a class that a using-declaration names": Case(
        f"namespace lib {{ struct Inner {{}}; }}\n{SIZE}",
        "return Size<T>::is",
        "using lib::Inner;\ntemplate <> struct Size<Inner> { static const int is = VALUE; };",
        "lib::Inner()",
    ),
    "an operator": Case(*can("t + t"), "BOTH inline int operator+(Tag, Tag) { return 0; }"),
    "an operator of a class that converts": Case(*can("t + t"), with_operator("BOTH Late(Tag) {}")),
    "an operator of a class that converts a namespace's namesake": Case(
        f"namespace lib {{ struct Tag {{}}; }}\n{can('t + t')[0]}",
        can("")[1],
        f"namespace lib {{ {with_operator('BOTH Late(const Tag&) {}')} }}",
        "lib::Tag()",
    ),
    "an operator of a class that converts a member's namesake": Case(
        f"struct Other {{}};\n{can('t + t')[0]}",
        can("")[1],
        with_operator("using Other = Tag; BOTH Late(const Other&) {}"),
    ),
    "an operator of a class that converts an inherited namesake": Case(
        f"struct Other {{}};\nstruct Base {{ using Other = Tag; }};\n{can('t + t')[0]}",
        can("")[1],
        with_operator("BOTH Late(const Other&) {}").replace("Late {", "Late : Base {"),
    ),
    "an operator of a class that converts by a later default argument": Case(
        *can("t + t"), with_operator("BOTH Late(Tag, int);") + "\nBOTH inline Late::Late(Tag, int = 0) {}"
    ),
    "an operator of a class that converts anything": Case(
        *can("t + t"), with_operator("template <class T> BOTH Late(T) {}")
    ),
    "an operator of a class that converts one value": Case(
        *can("t + 3"),
        'struct Late { BOTH Late(int n) __attribute__((enable_if(n == 3, ""))) {} };\n'
        "BOTH inline int operator+(Tag, Late) { return 0; }",
    ),
    "an operator of a class, for a type that becomes anything": becoming_anything(
        "template <class T> BOTH operator T()"
    ),
    "the same through an alias": becoming_anything(
        "template <class T> BOTH operator Same<T>()", "template <class T> using Same = T;\n"
    ),
    "the same in brackets": becoming_anything("template <class T, int = int{}> BOTH (operator T)()"),
    "a function with an unusual letter": Case(*can("größe(t)"), "BOTH inline int größe(Tag) { return 0; }"),
    "a function named like assert's": Case(
        *can("__assert_it(t)"), "BOTH inline int __assert_it(Tag) { return 0; }"
    ),
    "a function of a class that a number becomes": Case(
        *can("finite(t)"),
        "struct Late { BOTH Late(float) {} };\nBOTH inline int finite(Late) { return 0; }",
        "KIND",
    ),
    "the range of a loop": Case(*can("begin(t)"), "BOTH inline int* begin(Tag) { return 0; }"),
    "a deduction guide": Case(
        "template <class T> struct Box { T held; template <class U> BOTH Box(U) {} };\nBox(...) -> Box<char>;",
        "return sizeof(Box(t))",
        "Box(Tag) -> Box<long>;",
    ),
    "a friend's definition": evaluating(
        "constexpr int known(Tag)",
        "known(T())",
        "struct Late { friend constexpr int known(Tag) { return 3; } };",
    ),
    "a friend's definition of an operator": evaluating(
        "constexpr int operator+(Tag, Tag)",
        "T() + T()",
        "struct Late { friend constexpr int operator+(Tag, Tag) { return 3; } };",
    ),
    "a definition with C linkage in a new namespace": evaluating(
        'extern "C" const int known',
        "(sizeof(T), known)",
        'namespace late { extern "C" const int known = 3; }',
    ),
    "the definition of what a typedef declared": evaluating(
        "using Function = int(Tag);\nconstexpr Function known",
        "::known(T())",
        "constexpr int known(Tag) { return 3; }",
    ),
    "what makes a class a tuple": Case(
        "struct Two { int a, b; template <int> BOTH int get() { return 9; } };",
        "auto [a, b] = t; return a + b",
        "namespace std { template <class> struct tuple_size { static const int value = 2; };\n"
        "template <__SIZE_TYPE__, class> struct tuple_element { using type = int; }; }",
        "Two{1, 2}",
    ),
    "an extern template": extern("OUTSIDE template int twice(int);"),
    "one that mentions a later template": extern(
        "template <class> struct Own { using type = int; };\nextern template int twice(Own<int>::type);"
    ),
    "one beside a later template's": extern(
        "template <class> struct Own {};\nextern template struct Own<int>; extern\ntemplate int twice(int);"
    ),
    "one whose warning is switched off": extern(
        '#pragma clang diagnostic push\n#pragma clang diagnostic ignored "-Weverything"\n'
        "extern template int twice(int);\n#pragma clang diagnostic pop"
    ),
    "a variable that is initialised at run time": Case(
        "int next();\ntemplate <class T> int counted = next();\ninline int first() { return counted<int>; }",
        "return 1",
        "inline int second = next();",
    ),
    "a friend that instantiating defines": Case(
        "struct Flag { friend auto flag(Flag); };\n"
        "template <class T> struct Setter { friend auto flag(Flag) { return 0; } };\n" + can("flag(t)")[0],
        "return sizeof(Setter<T>)",
        "int is_set = sizeof(char[decltype(can(Flag(), 0))(1)]) + can(Flag(), 0);",
    ),
    "an operator that instantiating defines": evaluating(
        "constexpr int operator+(Tag, Tag);\n"
        "template <class T> struct Setter { friend constexpr int operator+(T, T) { return 3; } }",
        "T() + T()",
        "int set() { return sizeof(Setter<Tag>) + (Tag() + Tag()); }",
    ),
}
OUT_OF_REACH = {
    "a library's friends beside a function that it defines later": Case(
        "template <class A> constexpr int get(const A& a);\n"
        "template <class B> constexpr int get(const B&) { return 1; }\n"
        "template <class> struct Box { template <class T> friend constexpr int get(Box, T) { return 2; } };",
        "return get(t)",
        "",
    ),
    "new names": Case(
        FALLBACK, CALL, "struct Late {};\ntemplate <class T> BOTH int own(T) { return VALUE; }"
    ),
    "a namesake without parameters": Case(FALLBACK, CALL, "inline int choose() { return VALUE; }"),
    "a new namespace": Case(
        FALLBACK, CALL, f"namespace late {{}}\nnamespace late {{ {BETTER} }}\nusing namespace late;"
    ),
    "own specialisations": Case(
        FALLBACK,
        CALL,
        "template <class T> struct t {};\ntemplate <> struct t<Tag> { int get(); };\nint t<Tag>::get() { return 1; }\n"
        "template <class T> int own(T);\ntemplate <> int own(Tag) { return 1; }",
    ),
    "a specialisation for a later class": Case(
        f"{SIZE}\n{FALLBACK}",
        READ,
        "struct Late {};\ntemplate <> struct Size<Late> {};\ntemplate <> BOTH int choose(Late, long) { return 2; }",
    ),
    "an operator of a class that does not convert": Case(
        *can("t + t"), with_operator("BOTH explicit Late(Tag) {}")
    ),
    "an operator of a class, for a type that becomes any number": becoming_anything(
        "template <class T, enable_if_t<is_integral<T>{}>* = nullptr> BOTH operator T()",
        "template <class T> struct is_integral { constexpr operator bool() const { return __is_integral(T); } };\n"
        "template <bool> struct If {};\ntemplate <> struct If<true> { using type = void; };\n"
        "template <bool is> using enable_if_t = typename If<is>::type;\n",
    ),
    "such an operator in a namespace that is named": Case(
        f"namespace lib {{}}\n{can('t + t')[0]}",
        can("")[1],
        f"namespace lib {{ {with_operator('BOTH explicit Late(int) {}')} }}\nusing Named = lib::Late;",
    ),
    "an extern template of a later one": Case(
        FALLBACK + "\nextern template int choose(int, long);",
        CALL,
        "template <int> int own();\n#define DECLARE(how) \\\n  how template int own<1>();\nDECLARE(extern)\n"
        "template <class> struct Own {};\nextern template struct __attribute__((packed)) Own<int (*)(Own<Tag>)>;",
    ),
    "a template's own friends, and specialisations in a new namespace": Case(
        FALLBACK,
        CALL,
        "template <class T> struct Late { friend constexpr bool operator==(const Late&, T) { return true; } };\n"
        "Late<int> late;\n"
        "namespace own { template <class T> int choose(T); template <> int choose(Tag) { return 1; } }",
    ),
    "an operator that is a friend": Case(
        *can("t + t"),
        "struct Late { BOTH Late(Tag) {} friend BOTH int operator+(Late, Late) { return 0; } };",
    ),
}
