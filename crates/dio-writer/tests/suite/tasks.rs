use std::pin::Pin;
use std::task::{Context, Waker};

use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::common::*;

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

#[test]
fn tasks_on_one_thread_share_a_ring() {
    each_engine(|builder, dir| {
        let ring = builder.buffers(2, 128 * KIB).build().unwrap();
        let files = [(0, Some(0)), (5000, Some(5000)), (2 * MIB + 1, None), (MIB, Some(1 << 20))];
        block_on(async {
            let mut tasks = tokio::task::JoinSet::new();
            for (len, size) in files {
                let path = dir.join(len.to_string());
                let mut writer = ring.create(&path, size).unwrap();
                tasks.spawn(async move {
                    let bytes = data(1, len);
                    writer.write_all(&bytes[..len / 3]).await.unwrap();
                    // A flush that is started and forgotten.
                    let _ =
                        Pin::new(&mut writer).poll_flush(&mut Context::from_waker(Waker::noop()));
                    writer.write_all(&bytes[len / 3..len / 2]).await.unwrap();
                    writer.flush().await.unwrap();
                    assert!(std::fs::read(&path).unwrap().starts_with(&bytes[..len / 2]));
                    writer.write_all(&bytes[len / 2..]).await.unwrap();
                    writer.shutdown().await.unwrap();
                    assert_holds(&path, &bytes);
                    assert!(writer.write_all(b"late").await.is_err());
                    writer.shutdown().await.unwrap();
                });
            }
            tasks.join_all().await;
        });
    });
}
