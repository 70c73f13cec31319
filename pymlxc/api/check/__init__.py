"""`pymlxc check`: whether training on this machine agrees with plain ops on its CPU."""
