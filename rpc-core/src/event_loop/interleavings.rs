//! Every interleaving of the mailbox's own code, under loom. A lost wake-up shows as a deadlock.

use loom::sync::{Arc, Notify, atomic};

#[allow(clippy::duplicate_mod)]
#[path = "mailbox.rs"]
mod mailbox;

#[test]
fn no_mail_is_slept_through() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let shared = Arc::new((mailbox::Mailbox::default(), Notify::new()));
        for send in [mailbox::Mailbox::send, mailbox::Mailbox::signal] {
            let shared = shared.clone();
            loom::thread::spawn(move || send(&shared.0, ()).then(|| shared.1.notify()));
        }
        let take = || if shared.0.has_mail() { shared.0.take().count() } else { 0 };
        let mut taken = take();
        while taken < 2 {
            if shared.0.prepare_sleep() {
                shared.1.wait();
            }
            shared.0.finish_sleep();
            taken += take();
        }
    });
}

#[test]
fn no_mail_outlives_the_close() {
    loom::model(|| {
        let (mailbox, mail) = (Arc::new(mailbox::Mailbox::default()), std::sync::Arc::new(()));
        let (sender, sent) = (mailbox.clone(), mail.clone());
        let sender = loom::thread::spawn(move || sender.send(sent));
        mailbox.close();
        sender.join().unwrap();
        assert_eq!(std::sync::Arc::strong_count(&mail), 1);
    });
}
