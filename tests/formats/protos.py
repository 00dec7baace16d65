"""Protobuf classes for tests, as protoc would make them, from descriptors in text form."""

import confluent_kafka.schema_registry.protobuf  # noqa: F401  # registers the well-known files
from google.protobuf import descriptor_pool, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass

SCALARS = "double float int32 int64 uint32 uint64 sint64 fixed64 bool string bytes".split()  # noqa: SIM905


def field(number, name, kind, label="OPTIONAL", more=""):
    if kind in SCALARS:
        typed = f"type: TYPE_{kind.upper()}"
    else:
        typed = f'type: TYPE_{"ENUM" if kind.endswith("State") else "MESSAGE"} type_name: ".{kind}"'
    return f'field {{ name: "{name}" number: {number} label: LABEL_{label} {typed} {more} }}'


def entry(name, key, value):
    fields = field(1, "key", key) + field(2, "value", value)
    return f'nested_type {{ name: "{name}" {fields} options {{ map_entry: true }} }}'


def add(name, content, *imports, syntax="proto3"):
    heading = f'name: "{name}" package: "shop" syntax: "{syntax}"'
    text = " ".join((heading, *(f'dependency: "{each}"' for each in imports), content))
    file = text_format.Parse(text, FileDescriptorProto())
    descriptor_pool.Default().AddSerializedFile(file.SerializeToString())


def message(name):
    return GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(f"shop.{name}"))


add(
    "shop/money.proto",
    f"""message_type {{ name: "Money" {field(1, "amount", "confluent.type.Decimal")} }}""",
    "confluent/type/decimal.proto",
)
add(
    "shop/item.proto",
    f"""message_type {{
        name: "Item" {field(1, "sku", "string")} {field(2, "price", "shop.Money")}
    }}""",
    "shop/money.proto",
)
add(
    "shop/order.proto",
    f"""
    message_type {{
        name: "Order"
        {field(1, "order_id", "int64")}
        {field(2, "state", "shop.State")}
        {field(3, "items", "shop.Item", "REPEATED")}
        {field(4, "placed_at", "google.protobuf.Timestamp")}
        {field(5, "total", "confluent.type.Decimal")}
        {field(6, "card", "string", more="oneof_index: 0")}
        {field(7, "account", "int32", more="oneof_index: 0")}
        {field(8, "discount", "int32", more="oneof_index: 1 proto3_optional: true")}
        oneof_decl {{ name: "payment" }} oneof_decl {{ name: "_discount" }}
    }}
    message_type {{
        name: "Outer"
        nested_type {{ name: "First" }}
        nested_type {{ name: "Inner" {field(1, "noteText", "string")} }}
    }}
    enum_type {{
        name: "State" value {{ name: "NEW" number: 0 }} value {{ name: "PAID" number: 1 }}
    }}
    """,
    "shop/item.proto",
    "google/protobuf/timestamp.proto",
    "confluent/type/decimal.proto",
)
add(
    "shop/everything.proto",
    f"""message_type {{
        name: "Everything"
        {" ".join(field(number, f"a_{kind}", kind) for number, kind in enumerate(SCALARS, 1))}
        {field(20, "child", "shop.Everything")}
        {field(21, "children", "shop.Everything", "REPEATED")}
        {field(22, "by_number", "shop.Everything.ByNumberEntry", "REPEATED")}
        {field(23, "by_flag", "shop.Everything.ByFlagEntry", "REPEATED")}
        {field(24, "extra", "google.protobuf.Struct")}
        {field(25, "count", "google.protobuf.Int64Value")}
        {field(26, "took", "google.protobuf.Duration")}
        {field(27, "at", "google.protobuf.Timestamp")}
        {field(28, "day", "google.type.Date")}
        {field(29, "time", "google.type.TimeOfDay")}
        {field(30, "amount", "confluent.type.Decimal")}
        {field(31, "any", "google.protobuf.Any")}
        {entry("ByNumberEntry", "int64", "shop.Item")}
        {entry("ByFlagEntry", "bool", "string")}
    }}""",
    "shop/item.proto",
    *(f"google/protobuf/{name}.proto" for name in ("struct", "wrappers", "duration", "timestamp")),
    "google/protobuf/any.proto",
    "google/type/date.proto",
    "google/type/timeofday.proto",
    "confluent/type/decimal.proto",
)
add(
    "shop/old.proto",
    f"""message_type {{
        name: "Old" {field(1, "id", "int32", "REQUIRED")}
        {field(2, "size", "int32", more='default_value: "7"')}
    }}""",
    syntax="proto2",
)

Order, Inner, Everything, Old = map(message, ("Order", "Outer.Inner", "Everything", "Old"))
