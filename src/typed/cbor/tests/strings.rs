//! Text and bytes in serde's buffer.

use super::*;
use bytes::Bytes;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Either<A, B> {
    First(A),
    Second(B),
}

use Either::{First, Second};

const SAMPLES: [&[u8]; 4] = [b"", b"text", b"value", b"\xff\x00"];

#[test]
fn bytes_stay_bytes_beside_a_variant_of_text() {
    for bytes in SAMPLES.map(Bytes::from) {
        let text = String::from_utf8_lossy(&bytes).into_owned();
        survives_anywhere(Either::<String, Bytes>::Second(bytes.clone()));
        survives_anywhere(Either::<String, Bytes>::First(text.clone()));
        survives_anywhere(vec![First(text), Second(bytes.clone())]);
        survives_anywhere((bytes.clone(), Either::<String, _>::Second(bytes)));
    }
}

#[test]
fn bytes_stay_bytes_beside_a_variant_that_is_a_list() {
    for bytes in SAMPLES.map(Bytes::from) {
        survives_anywhere(Either::<Vec<f32>, Bytes>::Second(bytes.clone()));
        survives(Either::<String, _>::Second(Either::<_, Vec<f32>>::First(bytes)));
    }
}

#[test]
fn what_cannot_be_kept_apart_is_refused() {
    type TextListBytes = Either<String, Either<Vec<f32>, Bytes>>;
    refused::<TextListBytes>(Bytes::from("text"), "bytes would be read as text or as a list");
    refused::<Either<Bytes, String>>("text", "text would be read as bytes; give it the same type");
    refused::<Flat<Field<Bytes>>>(Field { value: "text" }, "text would be read as bytes");
    refused::<Flat<Field<String>>>(Field { value: Bytes::from("text") }, "expected a string");
}

#[test]
fn buffered_bytes_are_taken_whole() {
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Borrowing<'a> {
        Only { value: &'a [u8], name: &'a str },
    }
    #[derive(Serialize)]
    #[serde(tag = "type")]
    enum Sent {
        Only { value: Bytes, name: &'static str },
    }
    let message = encode(&Sent::Only { value: "text".into(), name: "name" });
    let Borrowing::Only { value, name } = decode(&message).unwrap();
    assert_eq!((value, name), (&b"text"[..], "name"));
}

#[test]
fn bytes_in_a_field_that_the_receiver_lacks_are_passed_over() {
    #[derive(Serialize)]
    struct Newer {
        value: &'static str,
        added: Bytes,
    }
    for value in ["", "text"] {
        let older = convert::<Flat<Field<String>>>(Newer { value, added: value.into() });
        assert_eq!(older.unwrap().rest.value, value);
    }
}

#[test]
fn lists_stay_lists_before_a_variant_of_bytes() {
    for list in [vec![], vec![104u32, 105], vec![1, 256]] {
        survives_anywhere(Either::<_, Bytes>::First(list.clone()));
        survives_anywhere(vec![First(list), Second(Bytes::from("hi")), Second(Bytes::new())]);
    }
}

#[test]
fn list_that_an_earlier_variant_would_take_for_bytes_is_refused() {
    type TextBytesList = Either<String, Either<Bytes, Vec<u32>>>;
    let cause = "a list would be read as bytes";
    for list in [vec![], vec![104, 105], vec![200; 3]] {
        let list: TextBytesList = Second(Second(list));
        refused::<TextBytesList>(list.clone(), cause);
        refused::<Vec<TextBytesList>>(vec![Second(First("hi".into())), list], cause);
    }
    refused::<Either<Bytes, Vec<u8>>>(vec![1u8], cause);
    refused::<Either<Bytes, Vec<String>>>(Vec::<String>::new(), cause);
    refused::<Either<Bytes, Either<bool, Vec<u8>>>>(vec![1u8], cause);
    survives::<TextBytesList>(Second(Second(vec![1, 256])));
}

#[test]
fn field_may_change_from_a_list_to_bytes_in_and_beside_the_buffer() {
    for list in [vec![], vec![104u8, 105]] {
        let inside = convert::<Flat<Field<Bytes>>>(Field { value: list.clone() });
        assert_eq!(inside.unwrap().rest.value, list);
        let beside = convert::<(Bytes, Untagged<Vec<u8>>)>((list.clone(), vec![7u8]));
        assert_eq!(beside.unwrap(), (list.into(), Untagged::Only(vec![7])));
    }
}
