"""What Paddle and ONNX share: a file's graph of ops is run as torch calls, with sizes carried as symbols."""
