use std::fs::File;
use std::io::{Write, read_to_string};

use super::*;

#[derive(Serialize, Deserialize)]
enum Known {
    Text(String),
    Pipes {
        first: Descriptor,
        second: Descriptor,
    },
}

impl Message for Known {
    const MAX_BYTES: usize = 1 << 20;
}

fn pair() -> (Channel<Known, Known>, Channel<Known, Known>) {
    Channel::pair().unwrap()
}

fn pipe_that_holds(text: &str) -> Descriptor {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(text.as_bytes()).unwrap();
    OwnedFd::from(reader).into()
}

/// The error for a frame that claims this length, from a sender that then goes.
fn refusal_of(length: usize, json: &str, descriptors: usize) -> String {
    let (sender, receiver) = pair();
    let mut forged = Outgoing {
        frame: [&(length as u32).to_le_bytes(), json.as_bytes()].concat(),
        sent: 0,
        descriptors: vec![pipe_that_holds(""); descriptors],
        message: PhantomData,
    };
    assert!(sender.try_send(&mut forged).unwrap().is_ready());
    sender.finish_sending();
    format!("{:#}", receiver.receive().err().expect("it was accepted"))
}

#[test]
fn descriptors_arrive_in_their_own_fields() {
    let (sender, receiver) = pair();
    let message = Known::Pipes {
        first: pipe_that_holds("one"),
        second: pipe_that_holds("two"),
    };
    sender.send(&message).unwrap();
    let Known::Pipes { first, second } = receiver.expect().unwrap() else {
        panic!("another message came")
    };
    let read = |pipe: Descriptor| read_to_string(File::from(pipe.into_owned().unwrap())).unwrap();
    assert_eq!([read(first), read(second)], ["one", "two"]);
}

#[test]
fn any_other_message_is_an_error() {
    for (json, descriptors, cause) in [
        (r#"{"Other":1}"#, 0, "no known kind"),
        ("", 0, "no known kind"),
        (r#"{"Text":""}"#, 1, "no part of it"),
        (r#"{"Pipes":{"first":0,"second":1}}"#, 1, "is missing"),
        (r#"{"Pipes":{"first":0,"second":0}}"#, 2, "is missing"),
    ] {
        let refusal = refusal_of(json.len(), json, descriptors);
        assert!(refusal.contains(cause), "{json}: {refusal}");
    }
    assert!(refusal_of(Known::MAX_BYTES + 1, "", 0).contains("too large"));
    assert!(refusal_of(100, "{", 0).contains("cut short"));
    assert!(Outgoing::new(&Known::Text("x".repeat(Known::MAX_BYTES))).is_err());
}

#[test]
fn a_message_larger_than_the_socket_passes_in_parts_without_waiting() {
    let (sender, receiver) = pair();
    let text = "x".repeat(Known::MAX_BYTES - 100);
    let mut outgoing = Outgoing::new(&Known::Text(text.clone())).unwrap();
    let mut incoming = Incoming::default();
    assert!(receiver.try_receive(&mut incoming).unwrap().is_pending());
    while sender.try_send(&mut outgoing).unwrap().is_pending() {
        assert!(receiver.try_receive(&mut incoming).unwrap().is_pending());
    }
    let whole = receiver.try_receive(&mut incoming).unwrap();
    assert!(matches!(whole, Poll::Ready(Some(Known::Text(received))) if received == text));
}
