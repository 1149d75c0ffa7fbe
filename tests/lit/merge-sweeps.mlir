// RUN: tilec opt %s -p merge-sweeps | filecheck %s

!rows = !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>
!total = !tile.tile<f32[1]>

// The sum joins the maximum's sweep, which goes backwards to end where the store's begins.
// CHECK-LABEL: func.func @online(
// CHECK:       scf.for
// CHECK-NEXT:  %[[BACK:.*]] = tile.map sub(
// CHECK-NEXT:  tile.range %c0, %n, %[[BACK]] axis=#tile.axis<@chunk1>
// CHECK:       kind="max"
// CHECK-NOT:   scf.for
// CHECK:       kind="add"
// CHECK:       scf.for %k
// CHECK-NEXT:  tile.range %c0, %n, %k
func.func @online(%x: !rows, %z: !rows, %y: !rows, %M: i64, %N: i64) attributes {names = ["x", "z", "y", "M", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %fill = tile.constant value="0.0" : f32
  %n = tile.assume %N low=917505 high=1048576 divisor=16 : i64
  tile.stage label="online" {
    %count1 = tile.count %c0, %n axis=#tile.axis<@chunk1> : i64
    %count2 = tile.count %c0, %n axis=#tile.axis<@chunk2> : i64
    %count3 = tile.count %c0, %n axis=#tile.axis<@chunk3> : i64
    %least = tile.constant value="-inf" : !total
    %top = scf.for %i = %c0 to %count1 step %c1 iter_args(%a = %least) -> (!total) : i64 {
      %start1, %stop1 = tile.range %c0, %n, %i axis=#tile.axis<@chunk1> : i64, i64
      %x1 = tile.load %x, %fill starts(%c0, %start1) steps(%c1, %c1) axes=[-1, 0] : !tile.tile<f32[@chunk1]>
      %most = tile.reduce %x1 kind="max" axis=0 : !total
      %a_1 = tile.map max(%a, %most) : !total
      scf.yield %a_1 : !total
    }
    %zero = tile.constant value="0.0" : !total
    %sum = scf.for %j = %c0 to %count2 step %c1 iter_args(%b = %zero) -> (!total) : i64 {
      %start2, %stop2 = tile.range %c0, %n, %j axis=#tile.axis<@chunk2> : i64, i64
      %x2 = tile.load %x, %fill starts(%c0, %start2) steps(%c1, %c1) axes=[-1, 0] : !tile.tile<f32[@chunk2]>
      %d = tile.map sub(%x2, %top) : !tile.tile<f32[@chunk2]>
      %e = tile.map exp2(%d) : !tile.tile<f32[@chunk2]>
      %part = tile.reduce %e kind="add" axis=0 : !total
      %b_1 = tile.map add(%b, %part) : !total
      scf.yield %b_1 : !total
    }
    scf.for %k = %c0 to %count3 step %c1 : i64 {
      %start3, %stop3 = tile.range %c0, %n, %k axis=#tile.axis<@chunk3> : i64, i64
      %x3 = tile.load %x, %fill starts(%c0, %start3) steps(%c1, %c1) axes=[-1, 0] : !tile.tile<f32[@chunk3]>
      %q = tile.map div(%x3, %sum) : !tile.tile<f32[@chunk3]>
      tile.store %y, %q starts(%c0, %start3) steps(%c1, %c1) axes=[-1, 0]
    }
  }
  func.return
}

// -----

!rows = !tile.tensor<f32["M", "N"] unit 1 align 16 mappable>
!total = !tile.tile<f32[1]>

// The maximum is another tensor's. Of three sweeps, the second turns round.
// CHECK-LABEL: func.func @apart(
// CHECK:       tile.range %c0, %n, %i
// CHECK:       scf.for %j
// CHECK-NEXT:  tile.map sub(%{{.*}}, %j)
// CHECK:       tile.range %c0, %n, %k
func.func @apart(%x: !rows, %z: !rows, %y: !rows, %M: i64, %N: i64) attributes {names = ["x", "z", "y", "M", "N"], target = "sm_90a"} {
  %c0 = tile.constant value="0" : i64
  %c1 = tile.constant value="1" : i64
  %fill = tile.constant value="0.0" : f32
  %n = tile.assume %N low=917505 high=1048576 divisor=16 : i64
  tile.stage label="apart" {
    %count1 = tile.count %c0, %n axis=#tile.axis<@chunk1> : i64
    %count2 = tile.count %c0, %n axis=#tile.axis<@chunk2> : i64
    %count3 = tile.count %c0, %n axis=#tile.axis<@chunk3> : i64
    %least = tile.constant value="-inf" : !total
    %top = scf.for %i = %c0 to %count1 step %c1 iter_args(%a = %least) -> (!total) : i64 {
      %start1, %stop1 = tile.range %c0, %n, %i axis=#tile.axis<@chunk1> : i64, i64
      %x1 = tile.load %x, %fill starts(%c0, %start1) steps(%c1, %c1) axes=[-1, 0] : !tile.tile<f32[@chunk1]>
      %most = tile.reduce %x1 kind="max" axis=0 : !total
      %a_1 = tile.map max(%a, %most) : !total
      scf.yield %a_1 : !total
    }
    %zero = tile.constant value="0.0" : !total
    %sum = scf.for %j = %c0 to %count2 step %c1 iter_args(%b = %zero) -> (!total) : i64 {
      %start2, %stop2 = tile.range %c0, %n, %j axis=#tile.axis<@chunk2> : i64, i64
      %x2 = tile.load %z, %fill starts(%c0, %start2) steps(%c1, %c1) axes=[-1, 0] : !tile.tile<f32[@chunk2]>
      %d = tile.map sub(%x2, %top) : !tile.tile<f32[@chunk2]>
      %e = tile.map exp2(%d) : !tile.tile<f32[@chunk2]>
      %part = tile.reduce %e kind="add" axis=0 : !total
      %b_1 = tile.map add(%b, %part) : !total
      scf.yield %b_1 : !total
    }
    scf.for %k = %c0 to %count3 step %c1 : i64 {
      %start3, %stop3 = tile.range %c0, %n, %k axis=#tile.axis<@chunk3> : i64, i64
      %x3 = tile.load %x, %fill starts(%c0, %start3) steps(%c1, %c1) axes=[-1, 0] : !tile.tile<f32[@chunk3]>
      %q = tile.map div(%x3, %sum) : !tile.tile<f32[@chunk3]>
      tile.store %y, %q starts(%c0, %start3) steps(%c1, %c1) axes=[-1, 0]
    }
  }
  func.return
}
