# Prints a backtrace at each instruction of three calls, and at a hardware breakpoint.
define steps
    set $step = 0
    while $step < 36
        stepi
        echo ==\n
        backtrace 4
        set $step = $step + 1
    end
end

break stepped_call
continue
steps
continue
steps
continue
steps
delete
break last_call
continue
hbreak 'picache::polymorphic area [Circle | Square]'
continue
echo ==\n
backtrace 4
info functions vm_method
delete
continue
