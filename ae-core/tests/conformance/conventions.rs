//! The standard traits and conversions that a Rust program expects.

use std::error::Error as StdError;
use std::io;

use ae_core::SendError;

use crate::support::*;

fn ids_are_ordered_by_creation() {
    fn assert_ids_increase<T: Ord + std::fmt::Debug>(mut create_id: impl FnMut() -> T) {
        let ids = [create_id(), create_id(), create_id()];
        assert!(ids.is_sorted_by(|a, b| a < b), "ids are not strictly increasing: {ids:?}");
    }

    let mut el = create_loop();
    assert_ids_increase(|| {
        el.create_file_event(create_socket_pair().0, R, log_event("a")).unwrap()
    });
    assert_ids_increase(|| el.call_after(HOUR, log_call("a")));
    assert_ids_increase(|| el.add_before_sleep(log_call("a")));

    #[cfg(feature = "signals")]
    {
        assert_ids_increase(|| el.watch_signal(libc::SIGUSR1, |_, _, _| {}).unwrap());
        let spawn_child = || std::process::Command::new("true").spawn().unwrap();
        assert_ids_increase(|| el.watch_child(spawn_child(), |_, _, _| {}).unwrap());
    }
}

fn send_and_registration_errors_convert_with_question_mark_operator() {
    macro_rules! get_converted_message {
        ($error_type:ty, $call:expr) => {
            (|| -> Result<(), $error_type> {
                $call?;
                Ok(())
            })()
            .unwrap_err()
            .to_string()
        };
    }
    macro_rules! assert_error_contains {
        ($text:literal, $call:expr) => {
            assert!(get_converted_message!(io::Error, $call).contains($text));
            assert!(get_converted_message!(Error, $call).contains($text));
            assert!(get_converted_message!(Box<dyn StdError + Send + Sync>, $call).contains($text));
        };
    }

    let mut el = Loop::<Log>::with_backend(0).unwrap();
    let handle = el.handle();
    let sender = el.bounded_channel(1, |_, _, ()| {});
    sender.send(()).unwrap();
    assert_error_contains!("is full", sender.try_send(()));
    assert_error_contains!(
        "does not fit",
        el.create_file_event(create_socket_pair().0, R, log_event("a"))
    );

    drop(el);
    assert_error_contains!("has been dropped", handle.post(log_call("a")));
    assert_eq!(io::Error::from(SendError::Full(())).kind(), io::ErrorKind::WouldBlock);
}

on_every_backend!(
    ids_are_ordered_by_creation,
    send_and_registration_errors_convert_with_question_mark_operator,
);

#[test]
fn time_and_instant_round_trip_and_never_move_deadline_earlier() {
    let earlier_time = Time::now();
    let instant = Instant::now();
    assert!(Time::from(instant) >= earlier_time);
    assert_eq!(Time::from(instant + HOUR) - Time::from(instant), HOUR);

    for time in [Time::from_nanos(0), earlier_time, Time::MAX] {
        assert_eq!(Time::from(Instant::from(time)), time);
    }
    assert_eq!(Time::from(Instant::from(Time::MAX) + HOUR), Time::MAX);
}
