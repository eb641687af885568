#!/bin/sh
# Puts this copy of Lorikeet in your menu, and lets it open .gguf files. --remove undoes that.
set -eu
here=$(dirname "$(readlink -f "$0")")
data=${XDG_DATA_HOME:-$HOME/.local/share}

(cd "$here/share" && find . -type f) | while read -r file; do
    if [ "${1:-}" = --remove ]; then
        rm -f "$data/$file"
    else
        install -D -m 644 "$here/share/$file" "$data/$file"
    fi
done
if [ "${1:-}" != --remove ]; then
    # Exec is unescaped twice: as a string, and then as a command line.
    program=$(printf %s "$here/bin/lorikeet" | sed 's/["`$\\]/\\&/g; s/\\/\\\\/g; s/%/%%/g')
    {
        grep -v '^Exec=' "$here/share/applications/lorikeet.desktop"
        printf 'Exec="%s" open %%F\n' "$program"
    } >"$data/applications/lorikeet.desktop"
    echo "Lorikeet is in your menu."
fi
update-mime-database "$data/mime" 2>/dev/null || true
update-desktop-database "$data/applications" 2>/dev/null || true
