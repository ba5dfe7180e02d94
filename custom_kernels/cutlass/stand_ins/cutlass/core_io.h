// Empty on purpose. CUTLASS's TRMM includes this header for printing, which needs <iostream>; NVRTC has none.
