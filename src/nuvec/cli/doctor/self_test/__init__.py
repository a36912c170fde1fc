"""`nuvec doctor --self-test`: each part of nuvec that depends on the machine, tried on this one."""
