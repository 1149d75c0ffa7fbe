// RUN: tilec opt %s -p lower-to-sm | filecheck %s

// TMA brings both operands of an aligned GEMM, and stores its result.
// CHECK-LABEL: func.func @tma(
// CHECK:       sm.channel slots=1
// CHECK:       sm.fetch {{.*}}%a
// CHECK:       sm.fetch {{.*}}%b
// CHECK-NOT:   sm.zero_tail
// CHECK:       sm.mma
// CHECK-NEXT:  sm.await {{.*}} pending=0
// CHECK-NEXT:  sm.release
// CHECK-NOT:   scf.if
// CHECK:       sm.store_async
func.func @tma(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %c128 = tile.constant value="128" : i64
  %c256 = tile.constant value="256" : i64
  %c64 = tile.constant value="64" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c128) : i64
  %1 = tile.map cdiv(%N_1, %c256) : i64
  %2 = tile.map cdiv(%K_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%0, %1) : i64
  %4 = tile.map min(%3, %sms) : i64
  tile.stage blocks(%4) label="tma" warps=8 resident=1 {
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %5 = tile.map mul(%0, %1) : i64
    %6 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    %7 = tile.map min(%5, %most_blocks) : i64
    %8 = scf.for %9 = %6 to %7 step %blocks iter_args(%10 = %6) -> (i64) : i64 {
      %11 = tile.map add(%9, %blocks) : i64
      %m = tile.map urem(%9, %0) : i64
      %n = tile.map udiv(%9, %0) : i64
      %12 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %12 low=0 high=268435456 divisor=1 : i64
      %13 = tile.map add(%m_start, %c128) : i64
      %m_stop = tile.map min(%13, %M_1) : i64
      %14 = tile.map sub(%m_stop, %m_start) : i64
      %m_length = tile.assume %14 low=1 high=128 divisor=1 : i64
      %15 = tile.map mul(%n, %c256) : i64
      %n_start = tile.assume %15 low=0 high=268435456 divisor=1 : i64
      %16 = tile.map add(%n_start, %c256) : i64
      %n_stop = tile.map min(%16, %N_1) : i64
      %17 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %17 low=1 high=256 divisor=1 : i64
      %acc = tile.constant value="0.0" : !tile.tile<f32[128, 256]>
      %acc_1 = scf.for %k = %c0 to %2 step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[128, 256]>) : i64 {
        %18 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %18 low=0 high=268435456 divisor=1 : i64
        %19 = tile.map add(%k_start, %c64) : i64
        %k_stop = tile.map min(%19, %K_1) : i64
        %20 = tile.map sub(%k_stop, %k_start) : i64
        %k_length = tile.assume %20 low=1 high=64 divisor=1 : i64
        %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %k_start) steps(%c1, %c1) lengths(%m_length, %k_length) axes=[0, 1] inside=[0] : !tile.tile<bf16[128, 64]>
        %b_tile = tile.load %b, %zero_bf16 starts(%k_start, %n_start) steps(%c1, %c1) lengths(%k_length, %n_length) axes=[0, 1] inside=[1] : !tile.tile<bf16[64, 256]>
        %acc_3 = tile.dot %a_tile, %b_tile addend(%acc_2) unit="wgmma" : !tile.tile<f32[128, 256]>
        scf.yield %acc_3 : !tile.tile<f32[128, 256]>
      }
      %21 = tile.map cast(%acc_1) : !tile.tile<bf16[128, 256]>
      tile.store %c, %21 starts(%m_start, %n_start) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] inside=[0, 1]
      scf.yield %11 : i64
    } {grid}
  }
  func.return
}

// -----

// Rows of 75 are not for TMA, but reach the same MMA. A group's last rows take the ordinary store.
// CHECK-LABEL: func.func @grouped_matmul(
// CHECK:       sm.copy {{.*}}%x
// CHECK:       sm.fetch {{.*}}%w
// CHECK:       sm.mma
// CHECK:       scf.if
// CHECK-NEXT:  sm.store_async
// CHECK:       tile.store
func.func @grouped_matmul(%x: !tile.tensor<bf16["M", "K"] unit 1 align 2>, %w: !tile.tensor<bf16["E", "K", "N"] unit 2 align 16 mappable>, %starts: !tile.tensor<i32["E + 1"] unit 0 align 16 mappable>, %y: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %E: i64, %N: i64) attributes {names = ["x", "w", "starts", "y", "M", "K", "E", "N"], target = "sm_90a"} {
  %c1 = tile.constant value="1" : i64
  %zero_i32 = tile.constant value="0" : i32
  %c0 = tile.constant value="0" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %c256 = tile.constant value="256" : i64
  %c64 = tile.constant value="64" : i64
  %c2 = tile.constant value="2" : i64
  %c128 = tile.constant value="128" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=65 high=128 divisor=1 : i64
  %E_1 = tile.assume %E low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%N_1, %c256) : i64
  %sms = sm.query what="multiprocessors" : i64
  tile.stage blocks(%sms) label="grouped_matmul" warps=8 resident=1 {
    %block = sm.query what="block" : i64
    %1 = scf.for %e = %c0 to %E_1 step %c1 iter_args(%2 = %block) -> (i64) : i64 {
      %starts_item = tile.load %starts, %zero_i32 starts(%e) steps(%c1) axes=[-1] : i32
      %3 = tile.map add(%e, %c1) : i64
      %starts_item_1 = tile.load %starts, %zero_i32 starts(%3) steps(%c1) axes=[-1] : i32
      %4 = tile.map cast(%starts_item) : i64
      %5 = tile.map cast(%starts_item_1) : i64
      %6 = tile.map sub(%5, %4) : i64
      %7 = tile.map max(%6, %c0) : i64
      %8 = tile.map cdiv(%7, %c128) : i64
      %blocks = sm.query what="blocks" : i64
      %9 = tile.map mul(%8, %0) : i64
      %10 = tile.assume %2 low=0 high=536870912 divisor=1 : i64
      %11 = scf.for %12 = %10 to %9 step %blocks iter_args(%13 = %10) -> (i64) : i64 {
        %14 = tile.map add(%12, %blocks) : i64
        %m = tile.map urem(%12, %8) : i64
        %n = tile.map udiv(%12, %8) : i64
        %15 = tile.map mul(%m, %c128) : i64
        %16 = tile.map add(%4, %15) : i64
        %m_start = tile.assume %16 low=-2147483648 high=2147483647 divisor=1 : i64
        %17 = tile.map add(%m_start, %c128) : i64
        %m_stop = tile.map min(%17, %5) : i64
        %18 = tile.map sub(%m_stop, %m_start) : i64
        %m_length = tile.assume %18 low=1 high=128 divisor=1 : i64
        %19 = tile.map mul(%n, %c256) : i64
        %n_start = tile.assume %19 low=0 high=268435456 divisor=1 : i64
        %20 = tile.map add(%n_start, %c256) : i64
        %n_stop = tile.map min(%20, %N_1) : i64
        %21 = tile.map sub(%n_stop, %n_start) : i64
        %n_length = tile.assume %21 low=1 high=256 divisor=1 : i64
        %acc = tile.constant value="0.0" : !tile.tile<f32[128, 256]>
        %acc_1 = scf.for %k = %c0 to %c2 step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[128, 256]>) : i64 {
          %22 = tile.map mul(%k, %c64) : i64
          %k_start = tile.assume %22 low=0 high=128 divisor=1 : i64
          %23 = tile.map add(%k_start, %c64) : i64
          %k_stop = tile.map min(%23, %K_1) : i64
          %24 = tile.map sub(%k_stop, %k_start) : i64
          %k_length = tile.assume %24 low=1 high=64 divisor=1 : i64
          %x_tile = tile.load %x, %zero_bf16 starts(%m_start, %k_start) steps(%c1, %c1) lengths(%m_length, %k_length) axes=[0, 1] : !tile.tile<bf16[128, 64]>
          %w_tile = tile.load %w, %zero_bf16 starts(%e, %k_start, %n_start) steps(%c1, %c1, %c1) lengths(%k_length, %n_length) axes=[-1, 0, 1] inside=[0, 2] : !tile.tile<bf16[64, 256]>
          %acc_3 = tile.dot %x_tile, %w_tile addend(%acc_2) unit="wgmma" : !tile.tile<f32[128, 256]>
          scf.yield %acc_3 : !tile.tile<f32[128, 256]>
        }
        %25 = tile.map cast(%acc_1) : !tile.tile<bf16[128, 256]>
        tile.store %y, %25 starts(%m_start, %n_start) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] inside=[1]
        scf.yield %14 : i64
      } {grid}
      %26 = tile.map sub(%11, %9) : i64
      scf.yield %26 : i64
    } {grid}
  }
  func.return
}

// -----

// sm_80 has no TMA, and its MMA is a warp's.
// CHECK-LABEL: func.func @ampere(
// CHECK-NOT:   sm.fetch
// CHECK:       sm.warp_mma
func.func @ampere(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_80"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %c128 = tile.constant value="128" : i64
  %c64 = tile.constant value="64" : i64
  %c2 = tile.constant value="2" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c128) : i64
  %1 = tile.map cdiv(%N_1, %c128) : i64
  %2 = tile.map cdiv(%K_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%sms, %c2) : i64
  %4 = tile.map mul(%0, %1) : i64
  %5 = tile.map min(%4, %3) : i64
  tile.stage blocks(%5) label="ampere" warps=4 across=2 resident=2 {
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %6 = tile.map mul(%0, %1) : i64
    %7 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    %8 = tile.map min(%6, %most_blocks) : i64
    %9 = scf.for %10 = %7 to %8 step %blocks iter_args(%11 = %7) -> (i64) : i64 {
      %12 = tile.map add(%10, %blocks) : i64
      %m = tile.map urem(%10, %0) : i64
      %n = tile.map udiv(%10, %0) : i64
      %13 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %13 low=0 high=268435456 divisor=1 : i64
      %14 = tile.map add(%m_start, %c128) : i64
      %m_stop = tile.map min(%14, %M_1) : i64
      %15 = tile.map sub(%m_stop, %m_start) : i64
      %m_length = tile.assume %15 low=1 high=128 divisor=1 : i64
      %16 = tile.map mul(%n, %c128) : i64
      %n_start = tile.assume %16 low=0 high=268435456 divisor=1 : i64
      %17 = tile.map add(%n_start, %c128) : i64
      %n_stop = tile.map min(%17, %N_1) : i64
      %18 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %18 low=1 high=128 divisor=1 : i64
      %acc = tile.constant value="0.0" : !tile.tile<f32[128, 128]>
      %acc_1 = scf.for %k = %c0 to %2 step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[128, 128]>) : i64 {
        %19 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %19 low=0 high=268435456 divisor=1 : i64
        %20 = tile.map add(%k_start, %c64) : i64
        %k_stop = tile.map min(%20, %K_1) : i64
        %21 = tile.map sub(%k_stop, %k_start) : i64
        %k_length = tile.assume %21 low=1 high=64 divisor=1 : i64
        %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %k_start) steps(%c1, %c1) lengths(%m_length, %k_length) axes=[0, 1] inside=[0] : !tile.tile<bf16[128, 64]>
        %b_tile = tile.load %b, %zero_bf16 starts(%k_start, %n_start) steps(%c1, %c1) lengths(%k_length, %n_length) axes=[0, 1] inside=[1] : !tile.tile<bf16[64, 128]>
        %acc_3 = tile.dot %a_tile, %b_tile addend(%acc_2) unit="mma.sync" : !tile.tile<f32[128, 128]>
        scf.yield %acc_3 : !tile.tile<f32[128, 128]>
      }
      %22 = tile.map cast(%acc_1) : !tile.tile<bf16[128, 128]>
      tile.store %c, %22 starts(%m_start, %n_start) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] inside=[0, 1]
      scf.yield %12 : i64
    } {grid}
  }
  func.return
}

// -----

// The sum ends inside the tensors, so both operands' tails are zeroed.
// CHECK-LABEL: func.func @prefix(
// CHECK:       sm.zero_tail {{.*}} axis=1
// CHECK:       sm.zero_tail {{.*}} axis=0
// CHECK:       sm.mma
func.func @prefix(%a: !tile.tensor<bf16[64, "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", 64] unit 1 align 16 mappable>, %depth: i32, %c: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>, %K: i64) attributes {names = ["a", "b", "depth", "c", "K"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %c64 = tile.constant value="64" : i64
  %c128 = tile.constant value="128" : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cast(%depth) : i64
  %1 = tile.map max(%0, %c0) : i64
  %2 = tile.map cdiv(%1, %c128) : i64
  tile.stage blocks(%c1) label="prefix" warps=4 resident=1 {
    %acc = tile.constant value="0.0" : !tile.tile<f32[64, 64]>
    %acc_1 = scf.for %k = %c0 to %2 step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[64, 64]>) : i64 {
      %3 = tile.map mul(%k, %c128) : i64
      %k_start = tile.assume %3 low=0 high=2147483647 divisor=1 : i64
      %4 = tile.map add(%k_start, %c128) : i64
      %k_stop = tile.map min(%4, %0) : i64
      %5 = tile.map sub(%k_stop, %k_start) : i64
      %k_length = tile.assume %5 low=1 high=128 divisor=1 : i64
      %a_tile = tile.load %a, %zero_bf16 starts(%c0, %k_start) steps(%c1, %c1) lengths(%c64, %k_length) axes=[0, 1] : !tile.tile<bf16[64, 128]>
      %b_tile = tile.load %b, %zero_bf16 starts(%k_start, %c0) steps(%c1, %c1) lengths(%k_length, %c64) axes=[0, 1] : !tile.tile<bf16[128, 64]>
      %acc_3 = tile.dot %a_tile, %b_tile addend(%acc_2) unit="wgmma" : !tile.tile<f32[64, 64]>
      scf.yield %acc_3 : !tile.tile<f32[64, 64]>
    }
    tile.store %c, %acc_1 starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
  }
  func.return
}

// -----

// On sm_100a the sum stays in tensor memory for the whole loop.
// CHECK-LABEL: func.func @tensor_memory(
// CHECK:       sm.acquire %sums
// CHECK:       scf.for
// CHECK:       sm.tensor_mma %sums
// CHECK:       }
// CHECK-NEXT:  sm.publish %sums
// CHECK:       sm.read_sums
func.func @tensor_memory(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 1 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_100a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %c128 = tile.constant value="128" : i64
  %c256 = tile.constant value="256" : i64
  %c64 = tile.constant value="64" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=1 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c128) : i64
  %1 = tile.map cdiv(%N_1, %c256) : i64
  %2 = tile.map cdiv(%K_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%0, %1) : i64
  %4 = tile.map min(%3, %sms) : i64
  tile.stage blocks(%4) label="tensor_memory" warps=8 resident=1 {
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %5 = tile.map mul(%0, %1) : i64
    %6 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    %7 = tile.map min(%5, %most_blocks) : i64
    %8 = scf.for %9 = %6 to %7 step %blocks iter_args(%10 = %6) -> (i64) : i64 {
      %11 = tile.map add(%9, %blocks) : i64
      %m = tile.map urem(%9, %0) : i64
      %n = tile.map udiv(%9, %0) : i64
      %12 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %12 low=0 high=268435456 divisor=1 : i64
      %13 = tile.map add(%m_start, %c128) : i64
      %m_stop = tile.map min(%13, %M_1) : i64
      %14 = tile.map sub(%m_stop, %m_start) : i64
      %m_length = tile.assume %14 low=1 high=128 divisor=1 : i64
      %15 = tile.map mul(%n, %c256) : i64
      %n_start = tile.assume %15 low=0 high=268435456 divisor=1 : i64
      %16 = tile.map add(%n_start, %c256) : i64
      %n_stop = tile.map min(%16, %N_1) : i64
      %17 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %17 low=1 high=256 divisor=1 : i64
      %acc = tile.constant value="0.0" : !tile.tile<f32[128, 256]>
      %acc_1 = scf.for %k = %c0 to %2 step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[128, 256]>) : i64 {
        %18 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %18 low=0 high=268435456 divisor=1 : i64
        %19 = tile.map add(%k_start, %c64) : i64
        %k_stop = tile.map min(%19, %K_1) : i64
        %20 = tile.map sub(%k_stop, %k_start) : i64
        %k_length = tile.assume %20 low=1 high=64 divisor=1 : i64
        %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %k_start) steps(%c1, %c1) lengths(%m_length, %k_length) axes=[0, 1] inside=[0] : !tile.tile<bf16[128, 64]>
        %b_tile = tile.load %b, %zero_bf16 starts(%k_start, %n_start) steps(%c1, %c1) lengths(%k_length, %n_length) axes=[0, 1] inside=[1] : !tile.tile<bf16[64, 256]>
        %acc_3 = tile.dot %a_tile, %b_tile addend(%acc_2) unit="tcgen05" : !tile.tile<f32[128, 256]>
        scf.yield %acc_3 : !tile.tile<f32[128, 256]>
      }
      %21 = tile.map cast(%acc_1) : !tile.tile<bf16[128, 256]>
      tile.store %c, %21 starts(%m_start, %n_start) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] inside=[0, 1]
      scf.yield %11 : i64
    } {grid}
  }
  func.return
}

// -----

// An MN-major operand keeps the widest swizzle at any width, and a column-major result is stored transposed.
// CHECK-LABEL: func.func @odd_width(
// CHECK:       !sm.channel<bf16[64, 104] swizzle 128>
// CHECK:       sm.store_async {{.*}} axes=[1, 0] transposed
func.func @odd_width(%a: !tile.tensor<bf16["M", "K"] unit 1 align 16 mappable>, %b: !tile.tensor<bf16["K", "N"] unit 1 align 16 mappable>, %c: !tile.tensor<bf16["M", "N"] unit 0 align 16 mappable>, %M: i64, %K: i64, %N: i64) attributes {names = ["a", "b", "c", "M", "K", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %zero_bf16 = tile.constant value="0.0" : bf16
  %c128 = tile.constant value="128" : i64
  %c104 = tile.constant value="104" : i64
  %c64 = tile.constant value="64" : i64
  %most_blocks = tile.constant value="536870912" : i64
  %M_1 = tile.assume %M low=1 high=268435456 divisor=16 : i64
  %K_1 = tile.assume %K low=1 high=268435456 divisor=16 : i64
  %N_1 = tile.assume %N low=1 high=268435456 divisor=16 : i64
  %0 = tile.map cdiv(%M_1, %c128) : i64
  %1 = tile.map cdiv(%N_1, %c104) : i64
  %2 = tile.map cdiv(%K_1, %c64) : i64
  %sms = sm.query what="multiprocessors" : i64
  %3 = tile.map mul(%0, %1) : i64
  %4 = tile.map min(%3, %sms) : i64
  tile.stage blocks(%4) label="odd_width" warps=8 resident=1 {
    %block = sm.query what="block" : i64
    %blocks = sm.query what="blocks" : i64
    %5 = tile.map mul(%0, %1) : i64
    %6 = tile.assume %block low=0 high=536870912 divisor=1 : i64
    %7 = tile.map min(%5, %most_blocks) : i64
    %8 = scf.for %9 = %6 to %7 step %blocks iter_args(%10 = %6) -> (i64) : i64 {
      %11 = tile.map add(%9, %blocks) : i64
      %m = tile.map urem(%9, %0) : i64
      %n = tile.map udiv(%9, %0) : i64
      %12 = tile.map mul(%m, %c128) : i64
      %m_start = tile.assume %12 low=0 high=268435456 divisor=1 : i64
      %13 = tile.map add(%m_start, %c128) : i64
      %m_stop = tile.map min(%13, %M_1) : i64
      %14 = tile.map sub(%m_stop, %m_start) : i64
      %m_length = tile.assume %14 low=1 high=128 divisor=1 : i64
      %15 = tile.map mul(%n, %c104) : i64
      %n_start = tile.assume %15 low=0 high=268435456 divisor=1 : i64
      %16 = tile.map add(%n_start, %c104) : i64
      %n_stop = tile.map min(%16, %N_1) : i64
      %17 = tile.map sub(%n_stop, %n_start) : i64
      %n_length = tile.assume %17 low=1 high=104 divisor=1 : i64
      %acc = tile.constant value="0.0" : !tile.tile<f32[128, 104]>
      %acc_1 = scf.for %k = %c0 to %2 step %c1 iter_args(%acc_2 = %acc) -> (!tile.tile<f32[128, 104]>) : i64 {
        %18 = tile.map mul(%k, %c64) : i64
        %k_start = tile.assume %18 low=0 high=268435456 divisor=1 : i64
        %19 = tile.map add(%k_start, %c64) : i64
        %k_stop = tile.map min(%19, %K_1) : i64
        %20 = tile.map sub(%k_stop, %k_start) : i64
        %k_length = tile.assume %20 low=1 high=64 divisor=1 : i64
        %a_tile = tile.load %a, %zero_bf16 starts(%m_start, %k_start) steps(%c1, %c1) lengths(%m_length, %k_length) axes=[0, 1] inside=[0] : !tile.tile<bf16[128, 64]>
        %b_tile = tile.load %b, %zero_bf16 starts(%k_start, %n_start) steps(%c1, %c1) lengths(%k_length, %n_length) axes=[0, 1] inside=[1] : !tile.tile<bf16[64, 104]>
        %acc_3 = tile.dot %a_tile, %b_tile addend(%acc_2) unit="wgmma" : !tile.tile<f32[128, 104]>
        scf.yield %acc_3 : !tile.tile<f32[128, 104]>
      }
      %21 = tile.map cast(%acc_1) : !tile.tile<bf16[128, 104]>
      tile.store %c, %21 starts(%m_start, %n_start) steps(%c1, %c1) lengths(%m_length, %n_length) axes=[0, 1] inside=[0, 1]
      scf.yield %11 : i64
    } {grid}
  }
  func.return
}

// -----

// Rows that are consecutive pixels, two apart, go by the im2col mode. The tap is an offset from the lower corner.
// CHECK-LABEL: func.func @pixels(
// CHECK-NOT:   sm.copy
// CHECK:       sm.fetch {{.*}}%x {{.*}} first({{.*}}) counts({{.*}}) reciprocals({{.*}}) axes=[0, 1, 2] strides=[2] lower=[-1] digits=2
func.func @pixels(%x: !tile.tensor<bf16[8, 16, 64] unit 2 align 16 mappable>, %w: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>) attributes {names = ["x", "w", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c2 = tile.constant value="2" : i64
  %c8 = tile.constant value="8" : i64
  %c64 = tile.constant value="64" : i64
  %zero = tile.constant value="0.0" : bf16
  tile.stage blocks(%c1) label="pixels" warps=4 resident=1 {
    %p = tile.iota axis=0 : !tile.tile<i64[64, 1]>
    %b = tile.map floordiv(%p, %c8) : !tile.tile<i64[64, 1]>
    %j = tile.map mod(%p, %c8) : !tile.tile<i64[64, 1]>
    %0 = tile.map mul(%j, %c2) : !tile.tile<i64[64, 1]>
    %1 = tile.map sub(%0, %c1) : !tile.tile<i64[64, 1]>
    %patch = tile.load %x, %zero starts(%b, %1, %c0) steps(%c1, %c1, %c1) lengths(%c64, %c64) axes=[-1, -1, 1] : !tile.tile<bf16[64, 64]>
    %weights = tile.load %w, %zero starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] : !tile.tile<bf16[64, 64]>
    %acc = tile.dot %patch, %weights unit="wgmma" : !tile.tile<f32[64, 64]>
    tile.store %y, %acc starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
  }
  func.return
}

// -----

// Arithmetic on an operand reads its slot, which is released after that.
// CHECK-LABEL: func.func @read_back(
// CHECK-NOT:   tile.load
// CHECK:       %[[SLOT:.*]] = sm.take %[[RING:[^ ]*]] :
// CHECK-NEXT:  sm.mma %[[SLOT]], %[[SLOT]]
// CHECK-NEXT:  sm.await
// CHECK-NEXT:  sm.from_shared %[[SLOT]]
// CHECK-NEXT:  sm.release %[[RING]]
func.func @read_back(%x: !tile.tensor<bf16[64, 64] unit 1 align 16 mappable>, %y: !tile.tensor<f32[64, 64] unit 1 align 16 mappable>) attributes {names = ["x", "y"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %c64 = tile.constant value="64" : i64
  %zero = tile.constant value="0.0" : bf16
  tile.stage blocks(%c1) label="read_back" warps=4 resident=1 {
    %a = tile.load %x, %zero starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1] : !tile.tile<bf16[64, 64]>
    %square = tile.dot %a, %a unit="wgmma" : !tile.tile<f32[64, 64]>
    %wide = tile.map cast(%a) : !tile.tile<f32[64, 64]>
    %both = tile.map mul(%square, %wide) : !tile.tile<f32[64, 64]>
    tile.store %y, %both starts(%c0, %c0) steps(%c1, %c1) lengths(%c64, %c64) axes=[0, 1]
  }
  func.return
}
