//! Application data that is attached to a connection.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::support::*;

on_every_network!(
    with_data_borrows_data_and_loop_together,
    values_of_different_types_are_stored_separately,
    data_borrowed_during_close_is_dropped,
    connection_ids_have_distinct_hashes,
);

fn with_data_borrows_data_and_loop_together() {
    let mut fixture = Fixture::new();
    let (conn, peer) = fixture.open_pair(&create_echo_service());
    assert_eq!(fixture.el.with_data(conn, |_, _: &mut String| ()), None);

    fixture.el.set_data(conn, String::from("Ada"));
    let is_queued = fixture.el.with_data(conn, |el, name: &mut String| {
        name.push('!');
        el.send(conn, name)
    });
    assert_eq!(is_queued, Some(true));
    assert_eq!(fixture.read_up_to(&peer, 4), b"Ada!");
    assert_eq!(fixture.el.data::<String>(conn).unwrap(), "Ada!");

    drop(peer);
    assert_eq!(fixture.wait_for_close_reason(), "PeerClosed");
    assert_eq!(fixture.el.with_data(conn, |_, _: &mut String| ()), None);
}

fn values_of_different_types_are_stored_separately() {
    let mut fixture = Fixture::new();
    let (conn, _peer) = fixture.open_pair(&create_echo_service());
    fixture.el.set_data(conn, 1_u8);
    fixture.el.set_data(conn, 20_u32);
    fixture.el.set_data(conn, 2_u8);
    let sum = fixture.el.with_data(conn, |el, u8_value: &mut u8| {
        el.with_data(conn, |_, u32_value: &mut u32| *u32_value + u32::from(*u8_value))
    });

    assert_eq!(sum, Some(Some(22)));
    assert_eq!(fixture.el.take_data::<u8>(conn), Some(2));
    assert_eq!(fixture.el.data::<u32>(conn), Some(&mut 20));
}

fn data_borrowed_during_close_is_dropped() {
    let mut fixture = Fixture::new();
    let drop_tracker = std::rc::Rc::new(());
    let (conn, _peer) = fixture.open_pair(&create_echo_service());
    let Fixture { mut el, mut state } = fixture;

    el.set_data(conn, drop_tracker.clone());
    el.with_data(conn, |el, _: &mut std::rc::Rc<()>| {
        el.abort(conn);
        for _ in 0..3 {
            el.process_events(&mut state, NO_WAIT).unwrap();
        }
    });
    assert_eq!(Fixture { el, state }.wait_for_close_reason(), "Aborted");
    assert_eq!(std::rc::Rc::strong_count(&drop_tracker), 1);
}

fn connection_ids_have_distinct_hashes() {
    let mut fixture = Fixture::new();
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let first_hash = hasher.hash_one(fixture.open_pair(&create_echo_service()).0);
    let second_hash = hasher.hash_one(fixture.open_pair(&create_echo_service()).0);
    assert_ne!(first_hash, second_hash);
}
