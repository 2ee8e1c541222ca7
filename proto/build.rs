use protox::prost_reflect::prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=wakeline.proto");
    let descriptors = protox::compile(["wakeline.proto"], ["."])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .bytes(".wakeline.v1.LogBytes.data")
        .bytes(".wakeline.v1.PeerMessage.log")
        .bytes(".wakeline.v1.BaseBackupResponse.archive")
        .compile_fds(descriptors)?;
    Ok(())
}
