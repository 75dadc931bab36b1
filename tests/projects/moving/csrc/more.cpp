#include <sdk.h>

#include "dep.h"
#include "generated.h"
#include "side.h"

int values[] = {MARK(FOUND), READ, TABLE, SIDE, DEP};
asm(".section .rodata\n.globl blob\n.type blob, @object\nblob: .incbin \"blob.txt\"\n.size blob, . - blob\n.text");
