echo 'int patched = MARK(51);' >> dep.h
