// Empty: compiling it tells setup.py whether the compiler knows an instruction set.
