fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=wakeline.proto");
    let descriptors = protox::compile(["wakeline.proto"], ["."])?;
    tonic_prost_build::configure()
        .bytes(".wakeline.v1.LogBytes.data")
        .bytes(".wakeline.v1.BaseBackupResponse.archive")
        .compile_fds(descriptors)?;
    Ok(())
}
