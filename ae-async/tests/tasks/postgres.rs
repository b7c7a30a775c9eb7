//! tokio-postgres against a real server, with no tokio runtime.

use std::pin::pin;

use ae_net::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use tokio_postgres::{Config, NoTls};

use crate::support::*;

const ROW_COUNT: i64 = 2_000_000;

fn format_rows(range: std::ops::Range<i64>) -> String {
    range.map(|number| format!("{number}\t{number:0100}\n")).collect()
}

async fn run_queries(address: String) -> Result<(), Box<dyn std::error::Error>> {
    let stream = ae_async::connect(address).await?;
    let (db, connection) = Config::new().user("postgres").connect_raw(stream, NoTls).await?;
    let connection_task = spawn(connection);

    let statement = db.prepare("SELECT 2 * $1::int").await?;
    let query_double =
        async |number: i32| db.query_one(&statement, &[&number]).await.map(|row| row.get(0));
    let results: Vec<i32> = futures_util::future::try_join_all((0..1000).map(query_double)).await?;
    assert!(results.into_iter().eq((0..2000).step_by(2)));
    assert!(db.simple_query("SELECT 1 / 0").await.is_err());
    assert!(timeout(MILLISECOND, db.simple_query("SELECT pg_sleep(0.5)")).await.is_err());

    db.batch_execute("CREATE TEMP TABLE numbers (number bigint, digits text)").await?;
    let mut sink = pin!(db.copy_in("COPY numbers FROM STDIN").await?);
    for start in (0..ROW_COUNT).step_by(1000) {
        sink.send(Bytes::from(format_rows(start..start + 1000))).await?;
    }
    assert_eq!(sink.finish().await?, ROW_COUNT as u64);

    let mut copy = pin!(db.copy_out("COPY (SELECT * FROM numbers ORDER BY 1) TO STDOUT").await?);
    let mut row_count = 0;
    let mut total_len = 0;
    while let Some(row) = copy.try_next().await? {
        assert!(row == format_rows(row_count..row_count + 1));
        row_count += 1;
        total_len += row.len();
    }
    assert_eq!(row_count, ROW_COUNT);
    println!("1,000 pipelined queries, and {row_count} rows of {} MiB in and out", total_len >> 20);

    drop((statement, db));
    Ok(connection_task.await??)
}

#[test]
#[ignore = "needs a server, which ci/async-check starts"]
fn tokio_postgres_runs_queries_and_large_copy() {
    let address =
        std::env::var("AE_TEST_POSTGRES").expect("AE_TEST_POSTGRES is the server's address");
    ae_async::run(run_queries(address)).unwrap();
}
