//! Reads a whole request or reply, within the memory that all of a run's calls share.

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Body as _;
use tokio::sync::OwnedSemaphorePermit;

use super::Call;
use crate::gateway::Body;
use crate::wire::MAX_BODY_BYTES;

pub enum Unread {
    TooLarge,
    NoRoom,
    Cut,
}

impl Call {
    pub(super) async fn read_body(
        &self,
        body: &mut Body,
    ) -> Result<(Vec<u8>, OwnedSemaphorePermit), Unread> {
        let take = |bytes: usize| {
            self.inference
                .room
                .clone()
                .try_acquire_many_owned(bytes as u32)
                .or(Err(Unread::NoRoom))
        };
        let announced = usize::try_from(body.size_hint().lower())
            .ok()
            .filter(|size| *size <= MAX_BODY_BYTES);
        let announced = announced.ok_or(Unread::TooLarge)?;
        let (mut room, mut bytes) = (take(announced)?, Vec::with_capacity(announced));
        while let Some(frame) = body.frame().await {
            let data = frame.or(Err(Unread::Cut))?.into_data().unwrap_or_default();
            if bytes.len() + data.len() > MAX_BODY_BYTES {
                return Err(Unread::TooLarge);
            }
            room.merge(take(
                (bytes.len() + data.len()).saturating_sub(room.num_permits()),
            )?);
            bytes.extend_from_slice(&data);
        }
        Ok((bytes, room))
    }
}

impl Unread {
    pub fn explained(&self) -> (StatusCode, String) {
        match self {
            Self::TooLarge => (
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("its body is over the limit of {} MiB", MAX_BODY_BYTES >> 20),
            ),
            Self::NoRoom => (
                StatusCode::SERVICE_UNAVAILABLE,
                "too many large bodies are in flight; try again".into(),
            ),
            Self::Cut => (StatusCode::BAD_REQUEST, "its body was cut short".into()),
        }
    }
}
