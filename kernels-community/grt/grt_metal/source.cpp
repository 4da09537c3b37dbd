// Embed the layer and the files of grt_gpu/algorithms.h as one string. The assembler finds them on the include path.
#ifdef __APPLE__
#define GRT_SECTION_DIRECTIVES ".const\n.private_extern grt_metal_source\n"
#else
#define GRT_SECTION_DIRECTIVES ".section .rodata\n.globl grt_metal_source\n.hidden grt_metal_source\n"
#endif

asm(GRT_SECTION_DIRECTIVES R"(
grt_metal_source:
.incbin "grt_metal/layer.h"
.incbin "grt_gpu/layout.h"
.incbin "grt_gpu/elementary.h"
.incbin "grt_gpu/rows.h"
.incbin "grt_gpu/stage.h"
.incbin "grt_gpu/feed_forward.h"
.incbin "grt_gpu/coupled_cascade.h"
.incbin "grt_gpu/coupled_cascade_backward.h"
.byte 0
.text
)");
