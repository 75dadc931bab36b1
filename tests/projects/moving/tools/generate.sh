cp "$(dirname "$0")/table.txt" "$1/generated.h"
[ -e "$1/side.h" ] || echo '#define SIDE MARK(52)' > "$1/side.h"
