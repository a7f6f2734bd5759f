# Turns picache.h into a C program that repeats its function types, and prints its constants and
# the places of its fields. Built with a later header, it must compile and print the same.

function show(expression) {
    body = body "    SHOW(" expression ");\n"
}

BEGIN {
    print "#include <picache.h>\n#include <stdio.h>"
    print "#define SHOW(value) printf(\"%s = %llu\\n\", #value, (unsigned long long)(value))"
}

/^ *\/\// { next }

# A name that ends with an underscore is private to the header. A register's name is defined only for
# its own processor. A constant that a later header lacks is not printed, and so still differs.
/^#define PICACHE_[A-Z0-9_]*[A-Z0-9] / {
    body = body "#ifdef " $2 "\n"
    show($2)
    body = body "#endif\n"
    next
}

/^typedef struct .* \{$/ { type = $3; can_grow = 0; next }

type && /^}/ {
    if (!can_grow) show("sizeof(" type ")")
    type = ""
    next
}

type && /;$/ {
    field = $NF
    gsub(/^\*+|\[.*|;$/, "", field)
    if (field == "size") can_grow = 1
    # A later release may give it a name and a meaning.
    if (field ~ /^reserved/) next
    show("offsetof(" type ", " field ")")
    show("sizeof(((" type " *)0)->" field ")")
    next
}

/^[a-z].*picache_[a-z0-9_]+\)?\(/ { in_declaration = 1 }

in_declaration { print; in_declaration = !/;$/ }

END { printf "int main(void) {\n%s}\n", body }
