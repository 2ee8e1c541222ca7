//! `proto/wakeline.proto` may gain things, and may neither lose nor change what it has had.
//!
//! Run with `SAVE_DESCRIPTOR=1`, a test that passes saves today's descriptor, which then guards the
//! additions too.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use prost::Message;
use prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorProto, FileDescriptorSet};
use wakeline_proto::DESCRIPTORS;

/// One sentence for each thing that a client's bytes or its generated code rely on.
#[derive(Default)]
struct Promises(BTreeSet<String>);

impl Promises {
    fn of(file: &FileDescriptorProto) -> Promises {
        let (mut promises, package) = (Promises::default(), file.package());
        promises.add_types(package, &file.message_type, &file.enum_type);
        for service in &file.service {
            promises.0.extend(service.method.iter().map(|method| {
                let (service, name) = (service.name(), method.name());
                let input = (method.input_type(), method.client_streaming());
                let output = (method.output_type(), method.server_streaming());
                format!("{package}.{service}/{name} takes {input:?} and gives {output:?}")
            }));
        }
        promises
    }

    fn add_types(&mut self, scope: &str, types: &[DescriptorProto], enums: &[EnumDescriptorProto]) {
        for each in enums {
            self.0.extend(each.value.iter().map(|value| {
                format!("{scope}.{}.{} is {}", each.name(), value.name(), value.number())
            }));
        }
        for message in types {
            let scope = format!("{scope}.{}", message.name());
            self.0.insert(format!("{scope} exists"));
            self.0.extend(message.field.iter().map(|field| {
                let (name, number) = (field.name(), field.number());
                let form = (field.label(), field.r#type(), field.type_name());
                let oneof = field.oneof_index.map(|at| message.oneof_decl[at as usize].name());
                format!("{scope}.{name} is field {number}, {form:?}, in oneof {oneof:?}")
            }));
            self.add_types(&scope, &message.nested_type, &message.enum_type);
        }
    }
}

fn files(descriptors: &[u8]) -> Vec<FileDescriptorProto> {
    FileDescriptorSet::decode(descriptors).unwrap().file
}

fn broken(old: &[FileDescriptorProto], new: &[FileDescriptorProto]) -> Vec<String> {
    let all = |files: &[_]| BTreeSet::from_iter(files.iter().flat_map(|it| Promises::of(it).0));
    all(old).difference(&all(new)).cloned().collect()
}

#[test]
fn the_services_keep_every_promise_of_the_saved_descriptor() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/wakeline.binpb");
    let saved = files(&fs::read(&path).unwrap());
    assert!(!saved.is_empty());
    assert_eq!(broken(&saved, &files(DESCRIPTORS)), [""; 0], "these no longer hold");
    if std::env::var_os("SAVE_DESCRIPTOR").is_some() {
        fs::write(path, DESCRIPTORS).unwrap();
    }
}

#[test]
fn a_removal_or_a_change_is_a_break_and_an_addition_is_none() {
    let mut today = files(DESCRIPTORS);
    today.retain(|file| file.package() == "wakeline.v1");
    let edits: [fn(&mut FileDescriptorProto); 6] = [
        |file| file.message_type[0].field[0].number = Some(999),
        |file| file.message_type[0].field[0].name = Some("renamed".into()),
        |file| file.message_type[0].field[0].set_type(Default::default()),
        |file| drop(file.message_type.pop()),
        |file| drop(file.service[0].method.pop()),
        |file| file.service[0].method[0].client_streaming = Some(true),
    ];
    for edit in edits {
        let mut edited = today.clone();
        edit(&mut edited[0]);
        assert_ne!(broken(&today, &edited), [""; 0]);
    }
    let mut earlier = today.clone();
    earlier[0].message_type[0].field.pop();
    earlier[0].service.pop();
    assert_eq!(broken(&earlier, &today), [""; 0]);
}
