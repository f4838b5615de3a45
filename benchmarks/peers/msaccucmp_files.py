"""Run by msprobe's Python: reads Ascend files with `msaccucmp`, the vendor's converter.

Arguments: MindSpore 2.0's Ascend library, then files. Beside each file it writes FILE.npz or FILE.output.0.json.

msaccucmp hands the protobuf header to a library of the CANN toolkit, which it does not ship. That one step is done
here by protobuf, with the vendor's own schema as compiled into MindSpore; all else is msaccucmp's code.
"""

import importlib
import importlib.util
import mmap
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

sys.path.insert(0, str(Path(importlib.util.find_spec("msprobe").origin).parent / "msaccucmp"))
big_dump_data = importlib.import_module("dump_parse.big_dump_data")
dump_data_parser = importlib.import_module("dump_parse.dump_data_parser")
dump_utils = importlib.import_module("dump_parse.dump_utils")

CONVERTERS = {3: "NC1HWC0_to_NCHW", 4: "FRACTAL_Z_to_NCHW", 29: "FRACTAL_NZ_to_ND", 32: "NDC1HWC0_to_NCDHW"}


def vendor_message(library):
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        start = image.find(b"\n\x0fdump_data.proto\x12")
        last_field = b"b\x06proto3"
        schema = descriptor_pb2.FileDescriptorProto.FromString(
            image[start : image.find(last_field, start) + len(last_field)]
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{schema.package}.DumpData"))


def main(library, *paths):
    message = vendor_message(library)

    def decode_header(parser):
        header = message.FromString(Path(parser.dump_file_path).read_bytes()[8 : 8 + parser.header_length])
        options = {"preserving_proto_field_name": True, "use_integers_for_enums": True}
        parser.dump_json_data = json_format.MessageToDict(header, **options)

    big_dump_data.BigDumpDataParser._parse_dump_to_json = decode_header
    for path in paths:
        if Path(path).name.startswith("Opdebug."):
            folder = Path(path).parent
            arguments = Namespace(dump_path=path, output_path=folder, dump_version=2, output_file_type="npy")
            dump_data_parser.DumpDataParser(arguments)._parse_one_file_exec(path)
            continue
        parsed = dump_utils.parse_dump_file(path, 2)
        arrays = []
        for tensor in (*parsed.input_data, *parsed.output_data):
            shape, original = list(tensor.shape), list(tensor.original_shape)
            if name := CONVERTERS.get(int(tensor.tensor_format)):
                converter = importlib.import_module(f"format_manager.builtin_format_convert.convert_{name}")
                converted = converter.convert(shape, original, tensor.data)
                if name == "NC1HWC0_to_NCHW":  # this converter alone leaves the padding channels to its caller
                    converted = converted[:, : original[1]]
                arrays.append(converted.reshape(original))
            else:
                arrays.append(tensor.data.reshape(shape))
        np.savez(f"{path}.npz", *arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
