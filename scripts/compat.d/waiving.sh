# shellcheck shell=bash disable=SC2154 # scripts/compat sets the variables that are not set here.
# The commands that scripts/compat.d/waivers describes and uses. scripts/compat sources this file.
#
# Each command edits the copy of the release that is being checked, in $scratch/release. It fails if
# what it names is not there exactly once, so that a mistyped waiver cannot pass unnoticed.

# applies RELEASE FILE REASON: whether a waiver is for the release that is being checked.
applies() {
    [[ " ${releases[*]} " == *" $1 "* ]] || fail "a waiver names $1, which is not a release"
    [[ -n $3 ]] || fail "a waiver for $2 of $1 gives no reason"
    [[ $1 == "$release" ]] || return 1
    [[ -f $scratch/release/$2 ]] || fail "a waiver names $2, which is not among the files taken from $release"
}

# require_one_line FILE PATTERN: exactly one line of the release's file matches the regular expression.
require_one_line() {
    [[ $(grep --count -- "$2" "$scratch/release/$1") == 1 ]] ||
        fail "a waiver needs exactly one line that matches \`$2\` in $1 of $release"
}

waive() {
    (($# == 5)) && [[ -n $3 ]] || fail "usage: waive RELEASE FILE OLD NEW REASON, not: $*"
    local file=$2 before=$3 after=$4 reason=$5 source
    applies "$1" "$file" "$reason" || return 0
    source=$(<"$scratch/release/$file")
    [[ $source == *"$before"* && $source != *"$before"*"$before"* ]] ||
        fail "a waiver needs exactly one \`$before\` in $file of $release"
    printf '%s\n' "${source%%"$before"*}$after${source#*"$before"}" >"$scratch/release/$file"
    echo "waived in $file: $reason"
}

waive_test() {
    (($# == 4)) || fail "usage: waive_test RELEASE FILE FUNCTION REASON, not: $*"
    local file=$2 function=$3 reason=$4 start
    applies "$1" "$file" "$reason" || return 0
    if [[ $file == *.rs ]]; then
        start="^ *fn $function("
        require_one_line "$file" "$start"
        sed --in-place "s/$start/#[cfg(false)] &/" "$scratch/release/$file"
    else
        # The function ends at the first brace in the first column. Each call has a line to itself.
        start="^static void $function(.*{\$"
        require_one_line "$file" "$start"
        sed --in-place "/$start/,/^}/d; /^ *$function(.*);\$/d" "$scratch/release/$file"
    fi
    echo "waived $function in $file: $reason"
}

waive_constant() {
    (($# == 3)) || fail "usage: waive_constant RELEASE NAME REASON, not: $*"
    local header=capi/include/picache.h name=$2 reason=$3
    applies "$1" "$header" "$reason" || return 0
    require_one_line "$header" "^#define $name "
    sed --in-place "/^#define $name /d" "$scratch/release/$header"
    echo "waived $name: $reason"
}
