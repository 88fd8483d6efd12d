"""mBART's layers, which have BART's weights but normalise each block's input instead of its output.

They keep BART's base classes and class names, by which transformers, FSDP and device maps find a layer.
"""

from transformers.models.bart import modeling_bart
from transformers.models.mbart.modeling_mbart import MBartDecoderLayer, MBartEncoderLayer


class BartEncoderLayer(modeling_bart.BartEncoderLayer):
    forward = MBartEncoderLayer.forward


class BartDecoderLayer(modeling_bart.BartDecoderLayer):
    forward = MBartDecoderLayer.forward
