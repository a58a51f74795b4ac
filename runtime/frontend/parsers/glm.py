"""GLM-4.5's and 4.7's calls: <tool_call>f<arg_key>s</arg_key><arg_value>x</arg_value></tool_call>"""

from llmc.runtime.frontend.parsers.keyed_format import KeyedFormat


class Glm(KeyedFormat):
    signs = ("<tool_call>", "<arg_key>")
    markers = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    stops = ("<|observation|>",)
    head, tail = "<tool_call>NAME", "</tool_call>"
    key_head, value_end = "<arg_key>KEY</arg_key><arg_value>", "</arg_value>"
