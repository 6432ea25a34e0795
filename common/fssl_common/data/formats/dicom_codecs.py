"""A pydicom plug-in that decodes with imagecodecs what pydicom and Pillow cannot: 12-bit and lossless JPEG."""

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_FAST_JPEG_2000 = (uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL)

# pydicom looks up this name and `is_available`.
DECODER_DEPENDENCIES = dict.fromkeys(_JPEG + _JPEG_LS + _FAST_JPEG_2000, ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def register() -> None:
    for syntax in DECODER_DEPENDENCIES:
        get_decoder(syntax).add_plugin("fssl", (__name__, "decode_frame"))


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    if runner.transfer_syntax in _JPEG:
        space = "RGB" if runner.samples_per_pixel == 3 else None  # No conversion: pydicom makes that from the fields.
        values = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(frame)
    else:
        values = imagecodecs.jpeg2k_decode(frame)
    runner.set_option("planar_configuration", 0)
    return bytes(values.astype(f"<u{runner.bits_allocated // 8}").tobytes())
