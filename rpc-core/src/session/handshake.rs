//! From the first frame to admission.
//!
//! The client speaks first, as iWARP demands. With a shared key, each side proves it by a MAC over
//! both nonces and the client's hello, and the credential travels sealed under the key. Until the server's welcome, nothing else may be sent.

use super::Session;
use super::arrival::Arrival;
use crate::error::CloseReason;
use crate::link::Link;
use crate::wire::{Frame, Greeting, Hello, Malformed, Nonce, Proof, Reader, Welcome};
use hkdf::Hkdf;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    Client,
    Server,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaiting {
    Hello,
    Challenge,
    Proof,
    Admission,
    Welcome,
    Nothing,
}

pub(super) struct Handshake {
    side: Side,
    awaiting: Awaiting,
    /// The hello's payload, the server's nonce, and the sealed credential.
    transcript: Vec<u8>,
    credential: Vec<u8>,
    /// Frames of the handshake and the goodbye, which leave in any phase.
    pub outbox: VecDeque<(Frame, Vec<u8>)>,
}

impl Handshake {
    pub fn new(side: Side) -> Handshake {
        let (transcript, credential, outbox) = Default::default();
        Handshake { side, awaiting: Awaiting::Hello, transcript, credential, outbox }
    }
}

fn nonce() -> Result<Nonce, CloseReason> {
    let mut nonce = Nonce::default();
    let fault =
        |cause| format!("the system gave no random bytes, by getrandom or /dev/urandom: {cause}");
    getrandom::fill(&mut nonce).map(|()| nonce).map_err(|cause| CloseReason::Lost(fault(cause)))
}

fn refusal(text: &str) -> CloseReason {
    CloseReason::Refused(text.to_owned())
}

impl Session {
    pub(super) fn start_handshake(&mut self) -> Result<(), CloseReason> {
        if self.handshake.side == Side::Client {
            let (nonce, credential, next) = match self.own.keyed {
                true => (nonce()?, Vec::new(), Awaiting::Challenge),
                false => (Nonce::default(), self.settings.credential.clone(), Awaiting::Welcome),
            };
            let hello = Hello { greeting: self.own, nonce, credential }.encode();
            self.handshake.transcript.clone_from(&hello);
            self.say(Frame::Hello, hello, next);
        }
        Ok(())
    }

    /// Seals a credential or opens a sealed one, with a pad that both nonces make unique. Only a
    /// holder of the key can read it, and the proofs cover it.
    fn apply_pad(&self, credential: &[u8]) -> Vec<u8> {
        let key = self.settings.shared_key.as_deref().expect("only keyed ends get this far");
        let mut pad = vec![0; credential.len()];
        Hkdf::<Sha256>::new(Some(&self.handshake.transcript), key)
            .expand(b"coverb credential", &mut pad)
            .expect("a credential is shorter than HKDF's limit");
        pad.iter().zip(credential).map(|(pad, byte)| pad ^ byte).collect()
    }

    fn say(&mut self, frame: Frame, payload: Vec<u8>, next: Awaiting) {
        self.handshake.outbox.push_back((frame, payload));
        self.handshake.awaiting = next;
        self.output.note_backlog();
    }

    /// Returns whether all of the outbox has left.
    pub(super) fn send_handshake(&mut self, link: &mut dyn Link) -> bool {
        while let Some((frame, payload)) = self.handshake.outbox.front() {
            if !self.output.emit(link, *frame, payload[..].into()) {
                return false;
            }
            self.handshake.outbox.pop_front();
        }
        true
    }

    fn mac(&self, prover: Side) -> Option<Hmac<Sha256>> {
        let key = self.settings.shared_key.as_ref()?;
        let mac = Hmac::new_from_slice(key).expect("HMAC takes keys of any length");
        let label = if prover == Side::Client { b"coverb client" } else { b"coverb server" };
        Some(Mac::chain_update(Mac::chain_update(mac, label), &self.handshake.transcript))
    }

    fn own_proof(&self) -> Proof {
        self.mac(self.handshake.side).map_or([0; 32], |mac| mac.finalize().into_bytes().into())
    }

    fn check_proof(&self, prover: Side, proof: &Proof) -> Result<(), CloseReason> {
        match self.mac(prover).map(|mac| mac.verify_slice(proof)) {
            Some(Err(_)) => Err(refusal("the shared keys differ")),
            _ => Ok(()),
        }
    }

    fn meet(&mut self, peer: Greeting) {
        self.peer = Greeting {
            message_buffer_bytes: peer.message_buffer_bytes.min(self.own.message_buffer_bytes),
            max_message_bytes: peer.max_message_bytes.min(self.own.max_message_bytes),
            ..peer
        };
    }

    pub(super) fn on_handshake(&mut self, frame: Frame, payload: &[u8]) -> Result<(), CloseReason> {
        match (self.handshake.awaiting, frame) {
            (Awaiting::Hello, Frame::Hello) => {
                let hello = Hello::decode(payload)?;
                self.meet(hello.greeting);
                self.handshake.credential = hello.credential;
                match (self.own.keyed, self.peer.keyed) {
                    (false, false) => self.await_admission(),
                    (true, false) => return Err(refusal("the server demands a shared key")),
                    (false, true) => return Err(refusal("the server has no shared key")),
                    (true, true) => {
                        let nonce = nonce()?;
                        self.handshake.transcript = [payload, &nonce].concat();
                        self.say(Frame::Challenge, nonce.into(), Awaiting::Proof);
                    }
                }
            }
            (Awaiting::Challenge, Frame::Challenge) => {
                let nonce: Nonce = Reader(payload).array()?;
                self.handshake.transcript.extend(nonce);
                let sealed = self.apply_pad(&self.settings.credential);
                self.handshake.transcript.extend(&sealed);
                self.say(
                    Frame::Proof,
                    [&self.own_proof()[..], &sealed].concat(),
                    Awaiting::Welcome,
                );
            }
            (Awaiting::Proof, Frame::Proof) => {
                let mut fields = Reader(payload);
                let (proof, sealed) = (fields.array()?, fields.credential()?);
                let credential = self.apply_pad(&sealed);
                self.handshake.transcript.extend(&sealed);
                self.check_proof(Side::Client, &proof)?;
                self.handshake.credential = credential;
                self.await_admission();
            }
            (Awaiting::Welcome, Frame::Welcome) => {
                let welcome = Welcome::decode(payload)?;
                self.check_proof(Side::Server, &welcome.proof)?;
                self.meet(welcome.greeting);
                self.handshake.awaiting = Awaiting::Nothing;
                self.open();
            }
            _ => {
                return Err(Malformed(format!("{frame:?} is out of place in the handshake")).into());
            }
        }
        Ok(())
    }

    fn await_admission(&mut self) {
        self.handshake.awaiting = Awaiting::Admission;
        self.callee.arrivals.push_back(Arrival::Admission);
    }

    /// What the client sent for the connect hook.
    pub fn credential(&self) -> &[u8] {
        &self.handshake.credential
    }

    /// Lets the client in, unless the connection has ended meanwhile.
    pub fn welcome(&mut self) {
        if self.handshake.awaiting == Awaiting::Admission && self.close_reason().is_none() {
            let welcome = Welcome { greeting: self.own, proof: self.own_proof() };
            self.say(Frame::Welcome, welcome.encode(), Awaiting::Nothing);
            self.open();
        }
    }
}
