"""The fused kernels behind scaled_dot_product_attention."""

from .names import find

flash = find("torch:ops.aten._scaled_dot_product_flash_attention")
flash_backward = find("torch:ops.aten._scaled_dot_product_flash_attention_backward")
efficient = find("torch:ops.aten._scaled_dot_product_efficient_attention")
efficient_backward = find("torch:ops.aten._scaled_dot_product_efficient_attention_backward")
on_cpu = find("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu")
on_cpu_backward = find("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")
