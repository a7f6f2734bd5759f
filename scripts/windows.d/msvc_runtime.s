# The symbols that Rust's MSVC target takes from Microsoft's static runtime, and MinGW's lacks.

        .text
# Probes a large frame's pages. MinGW has the same routine under another name.
        .globl __chkstk
__chkstk:
        jmp ___chkstk_ms

        .data
        .balign 8
# Only the addresses of these two are used: the vtable of C++'s type_info, and a mark for floating point.
        .globl "??_7type_info@@6B@", _fltused
"??_7type_info@@6B@":
_fltused:
        .quad 0
