//! The gRPC codec of the peering stream.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::{BufferSettings, Codec};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

/// tonic's usual codec, with buffers that start small and grow as needed. Most streams carry little
/// but heartbeats, and the default of 8 KiB for each direction adds up on a server with many peers.
pub(super) struct SmallBufferCodec<T, U>(PhantomData<(T, U)>);

fn buffer_settings() -> BufferSettings {
    const INITIAL_BYTES: usize = 512;
    /// How much the encoder collects before it passes the messages on. This is tonic's default.
    const BATCH_BYTES: usize = 32 << 10;
    BufferSettings::new(INITIAL_BYTES, BATCH_BYTES)
}

impl<T, U> Default for SmallBufferCodec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T, U> Codec for SmallBufferCodec<T, U>
where
    T: Message + 'static,
    U: Message + Default + 'static,
{
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = ProstDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<T, U>::raw_encoder(buffer_settings())
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<T, U>::raw_decoder(buffer_settings())
    }
}
