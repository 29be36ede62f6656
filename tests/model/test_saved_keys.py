from dataclasses import fields

from collinea.model.serialization import ModelRecord
from collinea.saved_keys import SAVED_KEYS, iter_saved_classes
from collinea.streaming.serialization import SummaryRecord


def test_saved_keys_name_only_fields_of_saved_classes():
    saved_classes = {*iter_saved_classes(ModelRecord), *iter_saved_classes(SummaryRecord)}
    field_names = {cls.__name__: {field.name for field in fields(cls)} for cls in saved_classes}
    assert len(field_names) == len(saved_classes)
    for class_name, keys in SAVED_KEYS.items():
        assert keys.keys() <= field_names[class_name]
        assert len({keys.get(name, name) for name in field_names[class_name]}) == len(field_names[class_name])
