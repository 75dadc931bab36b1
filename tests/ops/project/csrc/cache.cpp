float swap_blocks(float x) { return -x; }
